//! Reads the client's address from a forwarding header.
//!
//! Proxies append, so everything is read as bytes from the right: nothing that the client wrote
//! further left, however malformed, can hide or move a proxy's entry.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use axum::http::{HeaderMap, HeaderValue, header::FORWARDED};

use super::{Address, Forwarding, Trust};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Syntax {
    /// Addresses with or without ports, as in `X-Forwarded-For` and `X-Real-IP`.
    Plain,
    /// RFC 7239.
    Forwarded,
    /// Always with a port, and never with brackets.
    CloudFront,
}

pub(super) fn client(forwarding: &Forwarding, peer: Option<Address>, headers: &HeaderMap) -> Option<Address> {
    let syntax = match &forwarding.header {
        name if name == FORWARDED => Syntax::Forwarded,
        name if name.as_str() == "cloudfront-viewer-address" => Syntax::CloudFront,
        _ => Syntax::Plain,
    };
    let lines = headers.get_all(&forwarding.header).iter().rev().map(HeaderValue::as_bytes);
    let mut entries = lines.flat_map(|line| from_the_right(line, b',', syntax)).take(Trust::MAX_HOPS);
    match &forwarding.trust {
        Trust::Hops(hops) => entries.nth(hops - 1).and_then(|entry| address(entry, syntax)).or(peer),
        Trust::Peers { networks, unix } => {
            let mut client = peer;
            while client.map_or(*unix, |hop| networks.contains(hop))
                && let Some(before) = entries.next().and_then(|entry| address(entry, syntax))
            {
                client = Some(before);
            }
            client
        }
    }
}

/// The trimmed pieces between separators, last first, without the empty ones.
fn from_the_right(text: &[u8], separator: u8, syntax: Syntax) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    let pieces = std::iter::from_fn(move || {
        let text = rest?;
        let cut = match syntax {
            Syntax::Forwarded => last_outside_quotes(text, separator),
            _ => text.iter().rposition(|byte| *byte == separator),
        };
        rest = cut.map(|cut| &text[..cut]);
        Some(text[cut.map_or(0, |cut| cut + 1)..].trim_ascii())
    });
    pieces.filter(|piece| !piece.is_empty())
}

fn last_outside_quotes(text: &[u8], separator: u8) -> Option<usize> {
    let mut quoted = false;
    (0..text.len()).rev().find(|&at| {
        // Seen from the right, a quote inside a string is the opening one unless it is escaped.
        if text[at] == b'"' && !(quoted && text[..at].ends_with(b"\\")) {
            quoted = !quoted;
        }
        text[at] == separator && !quoted
    })
}

fn address(entry: &[u8], syntax: Syntax) -> Option<Address> {
    let node = if syntax == Syntax::Forwarded { for_parameter(entry)? } else { entry };
    let node = str::from_utf8(node).ok()?;
    let address = if syntax == Syntax::CloudFront {
        let (host, port) = node.rsplit_once(':')?;
        is_port(port).then(|| node_address(host))?
    } else {
        node_address(node)
    };
    address.map(Address::from)
}

/// The value of an element's `for`, if it has exactly one.
fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut values = from_the_right(element, b';', Syntax::Forwarded).filter_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    let value = values.next().filter(|_| values.next().is_none())?;
    Some(value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value))
}

/// Reads `v4`, `v4:port`, `v6`, `[v6]` or `[v6]:port`.
fn node_address(node: &str) -> Option<IpAddr> {
    if let Ok(v4) = node.parse::<Ipv4Addr>() {
        return Some(v4.into());
    }
    if let Some(bracketed) = node.strip_prefix('[') {
        let (host, after) = bracketed.split_once(']')?;
        return (after.is_empty() || after.strip_prefix(':').is_some_and(is_port)).then(|| ipv6(host))?;
    }
    match node.split_once(':') {
        Some((host, port)) if is_port(port) => host.parse::<Ipv4Addr>().ok().map(IpAddr::V4),
        _ => ipv6(node),
    }
}

/// A zone says which of the proxy's links the client is on, not who it is.
fn ipv6(text: &str) -> Option<IpAddr> {
    let address = text.split_once('%').map_or(text, |(address, _zone)| address);
    address.parse::<Ipv6Addr>().ok().map(IpAddr::V6)
}

/// A number, or RFC 7239's obfuscated port.
fn is_port(text: &str) -> bool {
    text.parse::<u16>().is_ok() || text.starts_with('_')
}
