use std::{pin::Pin, task::Context, time::Duration};

use tokio::time::{Sleep, sleep};

use crate::algorithm::Micros;

/// A waiter's one timer.
#[derive(Default)]
pub(super) struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    /// Wakes the task after `span`, instead of whenever it was set for.
    pub fn set(&mut self, span: Micros, cx: &mut Context<'_>) {
        // Shuttle runs tasks without tokio, so its scenarios wait on other requests alone.
        if cfg!(shuttle) {
            return;
        }
        let span = Duration::from_micros(span);
        let timer = self.0.get_or_insert_with(|| Box::pin(sleep(span)));
        timer.as_mut().reset(tokio::time::Instant::now() + span);
        if timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }
}
