//! Stands between a replica and Redis, and misbehaves as it is told.

use std::{
    io::Result,
    ops::RangeInclusive,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use fastrand::Rng;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    runtime::Runtime,
    sync::{mpsc::unbounded_channel, watch},
    task::JoinHandle,
    time::{Instant, sleep_until},
};

/// Relays go on while a test's own thread is blocked.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
});

pub struct Relay {
    port: u16,
    shared: Arc<Shared>,
    accepting: JoinHandle<()>,
}

struct Shared {
    plan: Mutex<Plan>,
    cuts: watch::Sender<()>,
}

struct Plan {
    server: u16,
    random: Rng,
    /// For each reply, in milliseconds.
    delay: RangeInclusive<u64>,
    next_reply: Fate,
    next_request: Duration,
    paused_until: Instant,
}

#[derive(Default)]
enum Fate {
    #[default]
    Delivered,
    Late(Duration),
    Lost,
}

impl Relay {
    pub fn to(server: u16, seed: u64) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let plan = Plan {
            server,
            random: Rng::with_seed(seed),
            delay: 0..=0,
            next_reply: Fate::Delivered,
            next_request: Duration::ZERO,
            paused_until: Instant::now(),
        };
        let (port, shared) = (
            listener.local_addr().unwrap().port(),
            Arc::new(Shared { plan: plan.into(), cuts: watch::Sender::new(()) }),
        );
        let relayed = shared.clone();
        let accepting = RUNTIME.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, relayed.clone()));
            }
        });
        Self { port, shared, accepting }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    fn plan(&self) -> std::sync::MutexGuard<'_, Plan> {
        self.shared.plan.lock().unwrap()
    }

    pub fn delay_replies(&self, millis: RangeInclusive<u64>) {
        self.plan().delay = millis;
    }

    pub fn delay_next_reply(&self, by: Duration) {
        self.plan().next_reply = Fate::Late(by);
    }

    /// It still arrives if the replica has hung up by then.
    pub fn delay_next_request(&self, by: Duration) {
        self.plan().next_request = by;
    }

    /// The connection ends in its place.
    pub fn lose_next_reply(&self) {
        self.plan().next_reply = Fate::Lost;
    }

    /// Holds all that is sent meanwhile, in both directions and on new connections too.
    pub fn pause(&self, span: Duration) {
        self.plan().paused_until = Instant::now() + span;
    }

    pub fn cut(&self) {
        self.shared.cuts.send_replace(());
    }

    pub fn switch_to(&self, server: u16) {
        self.plan().server = server;
        self.cut();
    }

    pub fn behave(&self) {
        let plan = &mut *self.plan();
        (plan.delay, plan.next_reply, plan.next_request) = (0..=0, Fate::Delivered, Duration::ZERO);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.accepting.abort();
        self.cut();
    }
}

async fn relay(client: TcpStream, shared: Arc<Shared>) -> Result<()> {
    let (mut cuts, port) = (shared.cuts.subscribe(), shared.plan.lock().unwrap().server);
    let server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    let requests = forward(from_client, to_server, || {
        let plan = &mut *shared.plan.lock().unwrap();
        Some(plan.paused_until.max(Instant::now() + std::mem::take(&mut plan.next_request)))
    });
    let replies = forward(from_server, to_client, || {
        let plan = &mut *shared.plan.lock().unwrap();
        let delay = match std::mem::take(&mut plan.next_reply) {
            Fate::Delivered => Duration::from_millis(plan.random.u64(plan.delay.clone())),
            Fate::Late(delay) => delay,
            Fate::Lost => return None,
        };
        Some(plan.paused_until.max(Instant::now() + delay))
    });
    tokio::select! {
        _ = cuts.changed() => {}
        _ = async { tokio::join!(requests, replies) } => {}
    }
    Ok(())
}

/// Passes each piece on when it is `due`, in order. With no time, it hangs up.
async fn forward(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, mut due: impl FnMut() -> Option<Instant>) {
    let (pieces, mut held) = unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer).await
            && let Some(due) = due()
        {
            let _ = pieces.send((due, buffer[..length].to_vec()));
        }
    };
    let write = async move {
        while let Some((due, piece)) = held.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let _ = to.write_all(&piece).await;
        }
    };
    tokio::join!(read, write);
}
