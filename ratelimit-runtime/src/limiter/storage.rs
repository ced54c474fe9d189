//! Attaches a store to a limiter that is being built.

use super::{compiled::Setup, counters::Families};
use crate::error::Problem;

/// Where usage outlasts the process: a `RedisStore` (feature `redis`) or a `FileStore` (feature `file`).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a store",
    label = "give a `RedisStore` or a `FileStore`"
)]
pub trait Store: Send + 'static {
    #[doc(hidden)]
    fn attach(self: Box<Self>, site: Site<'_>) -> Result<(), Vec<String>>;
}

/// No other crate can name it, and so none can implement [`Store`].
#[cfg_attr(not(feature = "file"), allow(dead_code, reason = "only a store has a use for it"))]
#[expect(missing_debug_implementations, reason = "no user sees one")]
pub struct Site<'a> {
    setup: &'a mut Setup,
    saved: &'a mut Families,
}

/// Returns the counters that the store had.
pub(super) fn attach(
    store: Option<Box<dyn Store>>,
    setup: &mut Setup,
    problems: &mut Vec<Problem>,
) -> Families {
    let mut saved = Families::default();
    setup.has_store = store.is_some();
    if let Some(Err(faults)) = store.map(|store| store.attach(Site { setup, saved: &mut saved })) {
        problems.extend(faults.into_iter().map(|fault| Problem::setting("store", fault)));
    }
    saved
}

#[cfg(any(feature = "file", feature = "redis"))]
fn teller(setup: &Setup) -> impl Fn(bool) + Send + Sync + 'static {
    let (watch, is_down) = (setup.watch.clone(), setup.store_is_down.clone());
    move |available: bool| {
        is_down.store(!available, std::sync::atomic::Ordering::Relaxed);
        watch.tell(crate::Event::StoreState { available });
    }
}

#[cfg(feature = "redis")]
impl Store for crate::RedisStore {
    fn attach(self: Box<Self>, Site { setup, .. }: Site<'_>) -> Result<(), Vec<String>> {
        let (remote, board) = self.start(setup.rulings.clone(), teller(setup))?;
        (setup.remote, setup.board, setup.digest) =
            (Some(remote), Some(board), super::digest::Digest::shared());
        Ok(())
    }
}

#[cfg(feature = "file")]
impl Store for crate::FileStore {
    fn attach(self: Box<Self>, Site { setup, saved }: Site<'_>) -> Result<(), Vec<String>> {
        let create = |family: &_| {
            super::compile::new_counter(family, Some(&Families::policy_of(family)), &setup.watch)
        };
        let digest = super::digest::Digest::keyed(self.secret());
        let (kept, writer) =
            self.load(&setup.rulings, create, teller(setup)).map_err(|error| vec![error.to_string()])?;
        *saved = Families::restored(kept, create);
        (setup.file, setup.digest) = (Some(writer), digest);
        Ok(())
    }
}
