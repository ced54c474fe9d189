//! Where replicas leave reports for each other.

use std::collections::HashMap;

use tokio::runtime::Handle;

use super::{commands::Commands, keys::KeyNames};

/// Posts a report, if there is one, takes down those of the replicas that are gone, and returns the rest if asked.
const SCRIPT: &str = "
local reports, expiries, now, life = KEYS[1], KEYS[2], tonumber(redis.call('TIME')[1]), 600
for _, replica in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now)) do
  redis.call('HDEL', reports, replica)
  redis.call('ZREM', expiries, replica)
end
if not ARGV[2] then
  return redis.call('HGETALL', reports)
end
redis.call('HSET', reports, ARGV[1], ARGV[2])
redis.call('ZADD', expiries, now + life, ARGV[1])
redis.call('PEXPIRE', reports, life * 1000)
redis.call('PEXPIRE', expiries, life * 1000)
return {}";

#[derive(Clone)]
pub(crate) struct Board {
    commands: Commands,
    keys: [String; 2],
    replica: u64,
    runtime: Handle,
}

impl Board {
    pub(super) fn new(commands: Commands, names: &KeyNames, runtime: Handle) -> Self {
        Self {
            commands,
            keys: ["reports", "reporters"].map(|part| names.of_limiter(part)),
            replica: names.holder,
            runtime,
        }
    }

    /// In place of this replica's last.
    pub fn post(&self, report: &[u8]) {
        drop(self.call(Some(report)));
    }

    /// The other replicas' reports, unless Redis is out of reach.
    pub async fn read(&self) -> Option<Vec<Vec<u8>>> {
        let mut reports = self.call(None).await.ok()??;
        reports.remove(&self.replica);
        Some(reports.into_values().collect())
    }

    fn call(&self, report: Option<&[u8]>) -> tokio::task::JoinHandle<Option<HashMap<u64, Vec<u8>>>> {
        let call = redis::cmd("EVAL").arg(SCRIPT).arg(2).arg(&self.keys).arg(self.replica).arg(report).take();
        let commands = self.commands.clone();
        self.runtime.spawn(async move { commands.run(call).await })
    }
}
