//! A random app, as plain data. Times are in milliseconds.

use std::fmt;

use fastrand::Rng;

pub const CLIENTS: usize = 3;
/// How long a request waits for pending permits, unless its limit has a queue.
pub const PENDING_WAIT: u64 = 5000;
pub const QUEUE_WAIT: u64 = 8000;
pub const HOUR: u64 = 3_600_000;
/// How far into an hour a run starts.
pub const PAST_THE_HOUR: u64 = HOUR - 9000;
/// The policies of the handler that works its cost out from an argument, and settles it.
pub const METERED: &[(usize, u64)] = &[(4, 1), (5, 2)];
/// The first two are the global limits of an outer and an inner limiter. Groups and handlers name the others.
pub const POLICIES: [&str; 6] = ["outer", "inner", "g", "h", "a", "b"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Fixed,
    Sliding,
    Bucket,
    Concurrency,
    /// By the hour.
    Calendar,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    Address,
    /// Two of the clients share one.
    ApiKey,
    Everyone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counts {
    All,
    Unauthorized,
    /// Refusals too.
    Failures,
}

#[derive(Clone, Copy, Debug)]
pub struct Numbers {
    pub since: u64,
    pub count: u64,
    pub window: u64,
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub algorithm: Algorithm,
    /// As built, and after each reload.
    pub numbers: Vec<Numbers>,
    pub owner: Owner,
    pub queue: u64,
    pub counts: Counts,
    /// Whether heavy requests cost double.
    pub is_weighted: bool,
}

#[derive(Clone, Debug)]
pub struct Policy {
    pub limits: Vec<Limit>,
    /// Set if a plan chooses the limits: how long it takes.
    pub plan: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Declaration {
    Global(usize),
    Group(usize),
    ExemptGroup,
    /// Policies, each with its cost.
    Handler(&'static [(usize, u64)]),
    ExemptHandler,
    PlainHandler,
}

/// A declaration, and the middleware in front of it.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub delay: u64,
    /// Whether the middleware answers 401 to a forged request.
    pub guards: bool,
    pub declaration: Declaration,
}

#[derive(Clone, Debug)]
pub struct App {
    pub policies: Vec<Policy>,
    /// Each from its outermost checkpoint to its handler.
    pub routes: Vec<Vec<Checkpoint>>,
}

pub fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

impl Numbers {
    pub fn draw(random: &mut Rng, since: u64) -> Self {
        Self { since, count: random.u64(2..=7), window: pick(random, &[2000, 10_000, 10_000, 60_000]) }
    }
}

impl Limit {
    fn draw(random: &mut Rng, may_queue: bool, may_weigh: bool) -> Self {
        use Algorithm::{Bucket, Calendar, Concurrency, Fixed, Sliding};
        let algorithm = pick(random, &[Fixed, Sliding, Sliding, Bucket, Concurrency, Calendar]);
        let counts =
            pick(random, &[Counts::All, Counts::All, Counts::All, Counts::Unauthorized, Counts::Failures]);
        Self {
            algorithm,
            numbers: vec![Numbers::draw(random, 0)],
            owner: pick(random, &[Owner::Address, Owner::Address, Owner::ApiKey, Owner::Everyone]),
            queue: if may_queue { pick(random, &[0, 2, 20]) } else { 0 },
            counts: if algorithm == Concurrency { Counts::All } else { counts },
            is_weighted: may_weigh && random.u8(..6) == 0,
        }
    }
}

impl App {
    pub fn draw(random: &mut Rng) -> Self {
        let policies = (0..POLICIES.len()).map(|policy| {
            // One handler names both "a" and "b", and may have only one queue.
            let limits = (0..pick(random, &[0, 1, 1, 1, 2]))
                .map(|nth| Limit::draw(random, nth == 0 && policy < 5, policy < 5));
            Policy { limits: limits.collect(), plan: (random.u8(..6) == 0).then(|| pick(random, &[0, 30])) }
        });
        let policies = policies.collect();
        let limiters = pick(random, &[1..2, 1..2, 0..2]);
        let routes = (0..random.usize(1..=3)).map(|_| {
            use Declaration::{ExemptGroup, ExemptHandler, Global, Group, Handler, PlainHandler};
            let mut declarations: Vec<_> = limiters.clone().map(Global).collect();
            for group in [2, 3] {
                declarations.extend(pick(random, &[None, None, None, Some(Group(group)), Some(ExemptGroup)]));
            }
            let named =
                [Handler(&[(4, 1)]), Handler(&[(5, 2)]), Handler(&[(4, 1), (5, 1)]), Handler(METERED)];
            let named = pick(random, &named);
            declarations.push(pick(random, &[PlainHandler, ExemptHandler, named.clone(), named]));
            let checkpoint = |declaration| Checkpoint {
                delay: pick(random, &[0, 0, 20, 150]),
                guards: random.u8(..4) == 0,
                declaration,
            };
            declarations.into_iter().map(checkpoint).collect()
        });
        Self { policies, routes: routes.collect() }
    }

    /// The policies at a checkpoint, each with its cost.
    pub fn policies_at(&self, route: usize, level: usize) -> Vec<(usize, u64)> {
        match self.routes[route][level].declaration {
            Declaration::Global(policy) | Declaration::Group(policy) => vec![(policy, 1)],
            Declaration::Handler(policies) => policies.to_vec(),
            _ => Vec::new(),
        }
    }

    pub fn is_metered(&self, route: usize) -> bool {
        self.routes[route].last().is_some_and(|last| last.declaration == Declaration::Handler(METERED))
    }

    /// Tells apart the declarations that lift limits. Routes with one handler share its attribute.
    pub fn nearest_declaration(&self, route: usize) -> usize {
        let handler = |route: &[Checkpoint]| route.last().map(|last| last.declaration.clone());
        let own = handler(&self.routes[route]).filter(|own| *own != Declaration::PlainHandler);
        self.routes.iter().position(|other| handler(other) == own).unwrap_or(route)
    }

    /// Whether a request that has waited at a checkpoint may then wait for a common limit further out.
    pub fn may_wait_to_take_again(&self, route: usize, level: usize) -> bool {
        let policies = (0..level).flat_map(|outer| self.policies_at(route, outer));
        let mut limits = policies.flat_map(|(policy, _)| &self.policies[policy].limits);
        limits.any(|limit| limit.owner == Owner::Everyone && (limit.queue > 0 || limit.counts != Counts::All))
    }

    /// If a nearer declaration lifts a checkpoint, the level that a request must reach to be no miss.
    pub fn lifted_at(&self, route: usize, level: usize) -> Option<usize> {
        use Declaration::{ExemptGroup, ExemptHandler, Global, Group, PlainHandler};
        let checkpoints = &self.routes[route];
        let is_declared =
            |inner: &usize| !matches!(checkpoints[*inner].declaration, Global(_) | PlainHandler);
        let mut nearer = (level + 1..checkpoints.len()).filter(is_declared);
        match checkpoints[level].declaration {
            Group(_) => nearer.next(),
            Global(_) => nearer
                .next_back()
                .filter(|last| matches!(checkpoints[*last].declaration, ExemptGroup | ExemptHandler)),
            _ => None,
        }
    }
}

impl fmt::Display for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.policies
            .iter()
            .enumerate()
            .try_for_each(|(number, policy)| writeln!(f, "policy {number}: {policy:?}"))?;
        self.routes
            .iter()
            .enumerate()
            .try_for_each(|(number, route)| writeln!(f, "route {number}: {route:?}"))
    }
}
