//! Commands other than the script of the jobs, on whichever connection the worker has.

use std::{sync::Arc, time::Duration};

use redis::{Cmd, FromRedisValue};
use tokio::time::timeout;

use super::connection::Connection;
use crate::{lock::Lock, warning::FirstTime};

/// The worker finds out about an outage, and this only gives up.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(super) struct Commands(Arc<Lock<Option<Connection>>>);

impl Commands {
    pub fn use_connection(&self, connection: Option<Connection>) {
        *self.0.lock() = connection;
    }

    pub async fn run<T: FromRedisValue>(&self, command: Cmd) -> Option<T> {
        static DENIED: FirstTime = FirstTime::new();
        let mut connection = self.0.lock().clone()?;
        let answer = timeout(PATIENCE, connection.send(&command)).await.ok()?;
        if let Some(error) =
            answer.as_ref().err().filter(|error| matches!(error.code(), Some("ERR" | "NOPERM")))
        {
            DENIED.warn(format_args!(
                "bans, blocks, overrides and busy keys are not shared, since Redis says: {error}. The manual has the ACL that they need"
            ));
        }
        redis::from_redis_value(answer.ok()?).ok()
    }
}
