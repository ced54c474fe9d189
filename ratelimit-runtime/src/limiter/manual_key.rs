use std::{any::Any, fmt, net::IpAddr};

use crate::client::Address;

/// A key for a [`PolicyHandle`](crate::PolicyHandle): text, a value, or an address.
///
/// `(key, address)` gives both, for a key such as `Key::manual().and(Key::ip())`. Text and addresses
/// never share a counter.
#[derive(Clone, Copy)]
pub struct ManualKey<'a> {
    pub(super) text: Option<&'a str>,
    pub(super) value: Option<&'a (dyn Any + Send + Sync)>,
    pub(super) client: Option<Address>,
}

impl<'a> ManualKey<'a> {
    const EMPTY: Self = Self { text: None, value: None, client: None };

    /// The value that [`Key::extension`](crate::Key::extension) and
    /// [`Policy::plan_for`](crate::Policy::plan_for) would find in a request, such as the user.
    pub fn of<T: Send + Sync + 'static>(value: &'a T) -> Self {
        Self { value: Some(value), ..Self::EMPTY }
    }
}

impl<'a> From<&'a str> for ManualKey<'a> {
    fn from(text: &'a str) -> Self {
        Self { text: Some(text), ..Self::EMPTY }
    }
}

impl<'a> From<&'a String> for ManualKey<'a> {
    fn from(text: &'a String) -> Self {
        text.as_str().into()
    }
}

impl From<IpAddr> for ManualKey<'_> {
    fn from(address: IpAddr) -> Self {
        (Self::EMPTY, address).into()
    }
}

impl<K: Into<Self>> From<(K, IpAddr)> for ManualKey<'_> {
    fn from((key, address): (K, IpAddr)) -> Self {
        Self { client: Some(address.into()), ..key.into() }
    }
}

impl fmt::Debug for ManualKey<'_> {
    /// The text may be a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManualKey").finish_non_exhaustive()
    }
}
