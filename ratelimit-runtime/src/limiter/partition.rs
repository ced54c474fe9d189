//! From a [`Key`] and a request to the [`Partition`] that the store counts under.
//!
//! Counters in Redis are named by these bytes, so they may change only with the format's version.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use ahash::RandomState;
use axum::{
    extract::{FromRequestParts, MatchedPath, RawPathParams},
    http::request::Parts,
};

use super::digest::{Digest, Tag};
use crate::{
    client::Address,
    policy::{Key, Source},
    store::Partition,
};

/// IPv4 addresses and "everyone" live among the multicast addresses, where no client does.
const IPV4: u128 = 0xffff_ffff << 96;
const EVERYONE: u128 = 0xffff_fffe << 96;

/// Who is asking: a request, or a key that was given by hand.
pub(crate) struct Subject<'a> {
    pub request: Option<&'a mut Parts>,
    pub client: Option<Address>,
    pub text: Option<&'a str>,
    /// Multiplies any that an attribute or a policy gives.
    pub cost: u64,
}

impl<'a> Subject<'a> {
    #[inline]
    pub fn new(request: &'a mut Parts, client: Option<Address>) -> Self {
        Self { request: Some(request), client, text: None, cost: 1 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Located {
    pub partition: Partition,
    /// The subject lacked the key, and is counted under its address.
    pub fell_back: bool,
}

#[derive(Clone)]
pub(super) struct Partitioner {
    digest: Digest,
    /// Secret, so that no client can make one salted partition meet another.
    salter: RandomState,
    ipv6_prefix: u8,
}

impl Partitioner {
    pub fn new(is_shared: bool) -> Self {
        Self { digest: Digest::new(is_shared), salter: RandomState::new(), ipv6_prefix: 128 }
    }

    pub fn grouping_by(self, ipv6_prefix: u8) -> Self {
        Self { ipv6_prefix, ..self }
    }

    /// `None` if the subject has neither the key nor an address.
    #[inline]
    pub fn locate(&self, key: &Key, subject: &mut Subject<'_>) -> Option<Located> {
        let whole = match (&key.source, subject.client) {
            (Source::Ip, Some(client)) => self.address_group(client),
            (Source::Everyone, _) => EVERYONE,
            _ => return self.locate_by_digest(key, subject),
        };
        Some(Located { partition: whole.into(), fell_back: false })
    }

    fn locate_by_digest(&self, key: &Key, subject: &mut Subject<'_>) -> Option<Located> {
        let mut digest = self.digest.clone();
        digest.push(Tag::Kind, key.kind.as_bytes());
        let mut fell_back = false;
        if self.write(key, subject, &mut digest).is_none() {
            digest = self.digest.clone();
            digest.push(Tag::Kind, key.kind.as_bytes());
            // Text alone for a pair would put all addresses under one counter.
            if let Some(text) = subject.text.filter(|_| !matches!(key.source, Source::And(_))) {
                digest.push(Tag::Text, text.as_bytes());
            } else {
                digest.push(Tag::Fallback, &self.address_group(subject.client?).to_be_bytes());
                fell_back = true;
            }
        }
        Some(Located { partition: digest.finish(), fell_back })
    }

    /// A client's partition, apart from all with another `salt`. Those with no address are one client.
    #[inline]
    pub fn of_client(&self, client: Option<Address>, salt: [u64; 2]) -> Partition {
        let Partition { high, low } = client.map_or(EVERYONE, |client| self.address_group(client)).into();
        Partition { high, low: low ^ self.salter.hash_one(salt) }
    }

    #[inline]
    fn address_group(&self, client: Address) -> u128 {
        match client.ipv4() {
            Some(address) => IPV4 | u128::from(address.to_bits()) << 64,
            None => client.0 & u128::MAX << (128 - self.ipv6_prefix),
        }
    }

    fn write(&self, key: &Key, subject: &mut Subject<'_>, digest: &mut Digest) -> Option<()> {
        match (&key.source, subject.request.as_deref_mut()) {
            (Source::Everyone, _) => {}
            (Source::Ip, _) => digest.push(Tag::Address, &self.address_group(subject.client?).to_be_bytes()),
            (Source::Value(value), _) => digest.push(Tag::Value, value.as_bytes()),
            (Source::And(pair), _) => pair.iter().try_for_each(|key| self.write(key, subject, digest))?,
            (Source::Or(pair), _) => {
                let before = digest.clone();
                (0..).zip(pair.iter()).find_map(|(choice, key)| {
                    digest.clone_from(&before);
                    digest.push(Tag::Choice, &[choice]);
                    self.write(key, subject, digest)
                })?;
            }
            (Source::Manual, _) | (_, None) => digest.push(Tag::Text, subject.text?.as_bytes()),
            (Source::Header(name), Some(request)) => {
                let value = request.headers.get(name.as_ref()?).filter(|value| !value.is_empty())?;
                digest.push(Tag::Text, value.as_bytes());
            }
            (Source::Route, Some(request)) => {
                digest.push(Tag::Text, request.extensions.get::<MatchedPath>()?.as_str().as_bytes());
            }
            (Source::PathParam(name), Some(request)) => {
                let params = path_params(request)?;
                let (_, value) = params.iter().find(|(param, _)| *param == &**name)?;
                digest.push(Tag::Text, value.as_bytes());
            }
            (Source::Computed(read), Some(request)) => {
                read(request, digest)?;
                digest.close(Tag::Text);
            }
        }
        Some(())
    }
}

/// axum offers path parameters only through an extractor, which never waits.
fn path_params(request: &mut Parts) -> Option<RawPathParams> {
    let extract = pin!(RawPathParams::from_request_parts(request, &()));
    match extract.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(params) => params.ok(),
        Poll::Pending => None,
    }
}
