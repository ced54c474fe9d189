//! Keys as people see them, and as they type them.

use std::{
    fmt::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use super::{
    checkpoint::Checkpoint,
    claim::Claim,
    compiled::{Compiled, CompiledLimit, CompiledPolicy},
    digest::{Fields, Tag},
    partition::{EVERYONE, IPV4},
    subject::{Stage, Subject},
};
use crate::{
    policy::{Key, Source},
    store::{Label, Partition},
};

const EVERYONES_LABEL: &str = "everyone";
const LONGEST_LABEL: usize = 80;

/// Takes down a key's fields in place of digesting them.
#[derive(Clone, Default)]
struct Transcript {
    text: String,
    ipv6_prefix: u8,
}

impl Fields for Transcript {
    fn push(&mut self, tag: Tag, bytes: &[u8]) {
        match (tag, bytes.try_into()) {
            (Tag::Kind | Tag::Choice, _) => return,
            (Tag::Address, Ok(bits)) => self.text += &address(u128::from_be_bytes(bits), self.ipv6_prefix),
            _ => self.text += &String::from_utf8_lossy(bytes),
        }
        self.close(tag);
    }

    fn close(&mut self, _: Tag) {
        self.text.push(' ');
    }
}

impl Write for Transcript {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.text.write_str(text)
    }
}

fn address(group: u128, ipv6_prefix: u8) -> String {
    match (group >> 96 << 96, u32::try_from(group << 32 >> 96)) {
        (EVERYONE, _) => EVERYONES_LABEL.into(),
        (IPV4, Ok(bits)) => Ipv4Addr::from_bits(bits).to_string(),
        _ => format!("{}/{ipv6_prefix}", Ipv6Addr::from_bits(group)),
    }
}

impl Compiled {
    /// With nothing but the key to go by.
    pub(super) fn bare_label(&self, Partition { high, low }: Partition) -> String {
        if low == 0 { address(u128::from(high) << 64, self.ipv6_prefix) } else { format!("#{high:016x}") }
    }
}

/// A key that someone has typed, or picked from a list.
#[derive(Clone)]
pub(crate) struct TypedKey {
    pub key: Partition,
    pub label: Label,
}

impl TypedKey {
    /// Those of the policy that count by this kind of key. `None` if it is for a plan to choose them.
    pub(super) fn limits<'a>(&self, config: &'a Compiled, policy: usize) -> Option<Vec<&'a CompiledLimit>> {
        let policy = &config.policies[policy];
        let limits: Vec<_> =
            config.limits[policy.limits.clone()].iter().filter(|it| it.key.kind == self.label.kind).collect();
        (!limits.is_empty() || policy.plans.is_empty()).then_some(limits)
    }
}

impl Checkpoint<'_> {
    pub(super) fn label(&self, claim: &Claim, subject: &mut Subject<'_>) -> Label {
        let (config, limit) = (&*self.config, claim.limit(&self.config));
        if limit.is_shadow {
            return Label {
                kind: Key::ip().to_string(),
                text: config.bare_label(self.client_group().into()),
            };
        }
        if let Some((_, named)) =
            self.policies().flatten().find(|(it, _)| it.name == claim.policy(config).name)
        {
            subject.turn_to(named);
        }
        self.label_of(claim.policy(config), &limit.key, claim.key, subject)
    }

    fn label_of(
        &self,
        policy: &CompiledPolicy,
        key: &Key,
        partition: Partition,
        subject: &mut Subject<'_>,
    ) -> Label {
        let mut transcript = Transcript { ipv6_prefix: self.config.ipv6_prefix, ..Transcript::default() };
        // Text that is given by hand stands in for each of the policy's keys, so it may be another's secret.
        let mut others = self.config.limits[policy.limits.clone()].iter().map(|limit| &limit.key);
        let may_be_secret = subject.request.is_none()
            && subject.text.is_some()
            && (!policy.plans.is_empty() || others.any(|other| !other.is_readable && other.texts() > 0));
        let text = match self.locate(key, subject).filter(|(found, _)| *found == partition) {
            Some((_, true)) => address(self.client_group(), self.config.ipv6_prefix),
            Some(_)
                if key.is_readable
                    && !may_be_secret
                    && !matches!(key.source, Source::Everyone)
                    && self.write(key, subject, &mut transcript).is_some() =>
            {
                let escaped =
                    transcript.text.trim_end().chars().take(LONGEST_LABEL).flat_map(|it| match it {
                        '"' | '\'' | '\\' => vec![it],
                        _ => it.escape_debug().collect(),
                    });
                escaped.collect()
            }
            _ => self.config.bare_label(partition),
        };
        Label { kind: key.to_string(), text }
    }

    /// The keys that `text` can mean in a policy: an address, a value of a declared key, both with a
    /// space between, or a value of one of the `kinds` that its plans choose.
    pub(super) fn typed_keys(&self, policy: usize, text: &str, kinds: &[String]) -> Vec<TypedKey> {
        let parse = |text: &str| text.split('/').next()?.parse::<IpAddr>().ok();
        let pair = text.rsplit_once(' ').and_then(|(text, address)| Some((text, parse(address)?)));
        let policy = &self.config.policies[policy];
        let mut keys: Vec<_> =
            self.config.limits[policy.limits.clone()].iter().map(|it| it.key.clone()).collect();
        if !policy.plans.is_empty() {
            keys.push(Key::ip());
            keys.extend(kinds.iter().filter_map(|kind| Key::of_kind(kind, text)));
        }
        let is_meant = |key: &&Key| match key.source {
            Source::Everyone if text != EVERYONES_LABEL => false,
            _ => !key.is_common() || self.config.has_only_common(policy),
        };
        let mut found = Vec::<TypedKey>::new();
        for key in keys.iter().filter(is_meant) {
            let has_address = key.find(|source| matches!(source, Source::Ip)).is_some();
            let (text, client) = match (parse(text).filter(|_| has_address), pair.filter(|_| has_address)) {
                (Some(address), _) => (None, Some(address)),
                (None, Some((text, address))) => (Some(text), Some(address)),
                _ if matches!(key.source, Source::Ip) || key.texts() > 1 => continue,
                _ => (Some(text), None),
            };
            let at = Checkpoint { client: client.map(Into::into), ..self.detached() };
            let subject = &mut Subject { request: None, text, weight: 1, stage: Stage::ByHand(None) };
            if let Some((partition, false)) =
                at.locate(key, subject).filter(|it| found.iter().all(|known| known.key != it.0))
            {
                found.push(TypedKey { key: partition, label: at.label_of(policy, key, partition, subject) });
            }
        }
        found
    }
}
