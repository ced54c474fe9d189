//! Time zones, each read once and kept for good, so that a limit can name one and stay `Copy`.

use std::sync::{LazyLock, PoisonError, RwLock};

use ahash::HashMap;
use jiff::tz::TimeZone;
use siphasher::sip::SipHasher13;

/// A plan may get its names from customers, so only this many wrong ones are kept to be told of.
const MOST_UNKNOWN: usize = 64;
const LONGEST_NAME: usize = 64;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Zone {
    pub name: &'static str,
    /// A digest of the name. It is stored.
    pub id: u32,
    pub rules: TimeZone,
}

/// A zone, or the name that is none.
pub(crate) type Found = Result<&'static Zone, &'static str>;

static BY_ID: LazyLock<RwLock<HashMap<u32, Found>>> =
    LazyLock::new(|| RwLock::new([(UTC.id, Ok(&UTC))].into_iter().collect()));

pub(crate) static UTC: Zone = Zone { name: "UTC", id: 0, rules: TimeZone::UTC };

impl Zone {
    pub(super) const ID_BITS: u32 = 27;

    /// By its IANA name, in any case.
    pub fn named(name: &str) -> Found {
        let name = name.trim().get(..LONGEST_NAME).unwrap_or(name.trim());
        let digest = SipHasher13::new().hash(name.to_ascii_lowercase().as_bytes()) % (1 << Self::ID_BITS);
        let id = if name.eq_ignore_ascii_case(UTC.name) { UTC.id } else { digest.try_into().unwrap_or(0) };
        let is_it = |found: &Found| found.map_or_else(|it| it, |zone| zone.name).eq_ignore_ascii_case(name);
        if let Some(known) = Self::known(id) {
            return if is_it(&known) { known } else { Err("") };
        }
        let (rules, mut all) = (TimeZone::get(name), BY_ID.write().unwrap_or_else(PoisonError::into_inner));
        if rules.is_err() && all.values().filter(|found| found.is_err()).count() >= MOST_UNKNOWN {
            return Err("");
        }
        *all.entry(id).or_insert_with(|| {
            let name = &*name.to_owned().leak();
            rules.map(|rules| &*Box::leak(Box::new(Self { name, id, rules }))).map_err(|_| name)
        })
    }

    pub(super) fn with_id(id: u32) -> Option<&'static Self> {
        Self::known(id)?.ok()
    }

    fn known(id: u32) -> Option<Found> {
        BY_ID.read().unwrap_or_else(PoisonError::into_inner).get(&id).copied()
    }
}

#[test]
fn no_two_zones_have_one_id() {
    let names: Vec<_> = jiff::tz::db().available().collect();
    assert!(names.len() > 400);
    for name in names {
        assert!(Zone::named(name.as_str()).is_ok(), "{name}");
    }
}
