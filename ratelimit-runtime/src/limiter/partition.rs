//! From a [`Key`] and a request to the [`Partition`] that the store counts under.
//!
//! Counters in Redis are named by these bytes, so they may change only with the format's version.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use axum::{
    extract::{FromRequestParts, MatchedPath, RawPathParams},
    http::{Method, request::Parts},
};

use super::{
    checkpoint::Checkpoint,
    digest::{Fields, Tag},
    spelling,
    subject::Subject,
};
use crate::{
    client::Address,
    policy::{Key, Source, standard_method},
    store::Partition,
};

/// IPv4 addresses and "everyone" live among the multicast addresses, where no client does.
pub(super) const IPV4: u128 = 0xffff_ffff << 96;
pub(super) const EVERYONE: u128 = 0xffff_fffe << 96;

impl Checkpoint<'_> {
    /// Also says if the subject lacked the key, and is counted under its address. `None` if it has neither.
    #[inline(always)]
    pub(super) fn locate(&self, key: &Key, subject: &mut Subject<'_>) -> Option<(Partition, bool)> {
        let whole = match (&key.source, self.client, self.lifted) {
            (_, client, Some(salt)) => {
                // With no address, only the lifted limit's own key tells clients apart.
                let by_key = client.is_none().then(|| self.locate_by_digest(key, subject)).flatten();
                let Partition { high, low } = by_key.map_or_else(|| self.client_group().into(), |(it, _)| it);
                return Some((Partition { high, low: low ^ self.config.setup.salter.hash_one(salt) }, false));
            }
            (Source::Ip, Some(client), _) => self.address_group(client),
            (Source::Everyone, ..) => EVERYONE,
            _ => return self.locate_by_digest(key, subject),
        };
        Some((whole.into(), false))
    }

    fn locate_by_digest(&self, key: &Key, subject: &mut Subject<'_>) -> Option<(Partition, bool)> {
        let start = || {
            let mut digest = self.config.setup.digest.clone();
            digest.push(Tag::Kind, key.kind.as_bytes());
            digest
        };
        let (mut digest, mut fell_back) = (start(), false);
        if self.write(key, subject, &mut digest).is_none() {
            digest = start();
            if subject.request.is_some() && subject.text.is_none() && key.needs_manual() {
                return None;
            }
            // Text alone for a pair would put all addresses under one counter.
            if let (None, Some(text), false) =
                (&subject.request, subject.text, matches!(key.source, Source::And(_)))
            {
                digest.push(Tag::Text, text.as_bytes());
            } else {
                digest.push(Tag::Fallback, &self.address_group(self.client?).to_be_bytes());
                fell_back = true;
            }
        }
        Some((digest.finish(), fell_back))
    }

    /// Those with no address are one client.
    pub(super) fn client_group(&self) -> u128 {
        self.client.map_or(EVERYONE, |client| self.address_group(client))
    }

    #[inline]
    fn address_group(&self, client: Address) -> u128 {
        match client.ipv4() {
            Some(address) => IPV4 | u128::from(address.to_bits()) << 64,
            None => client.0 & u128::MAX << (128 - self.config.ipv6_prefix),
        }
    }

    pub(super) fn write(&self, key: &Key, subject: &mut Subject<'_>, digest: &mut impl Fields) -> Option<()> {
        let text = subject.text;
        match (&key.source, subject.request.as_deref_mut()) {
            (Source::Everyone, _) => {}
            (Source::Ip, _) => digest.push(Tag::Address, &self.address_group(self.client?).to_be_bytes()),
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
            (Source::Header(name), request) => {
                let name = name.as_ref()?;
                let value = match request {
                    Some(request) => request.headers.get(name).filter(|value| !value.is_empty())?.as_bytes(),
                    None => text?.as_bytes(),
                };
                digest.push(Tag::Text, &spelling::header(name, value));
            }
            (Source::PathParam(_), None) => digest.push(Tag::Text, spelling::path_param(text?).as_bytes()),
            (Source::PathParam(name), Some(request)) => {
                let params = path_params(request)?;
                let (_, value) = params.iter().find(|(param, _)| *param == &**name)?;
                digest.push(Tag::Text, spelling::path_param(value).as_bytes());
            }
            (Source::Route, Some(request)) => {
                digest.push(Tag::Text, request.extensions.get::<MatchedPath>()?.as_str().as_bytes());
            }
            (Source::Method, Some(Parts { method, .. })) => {
                let name = if *method == Method::HEAD { "GET" } else { method.as_str() };
                digest.push(Tag::Text, standard_method(method).map_or("", |_| name).as_bytes());
            }
            (Source::Computed(computed), request) if request.is_some() || text.is_none() => {
                (computed.write)(subject.inputs(), digest)?;
                digest.close(Tag::Text);
            }
            _ => digest.push(Tag::Text, text?.as_bytes()),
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
