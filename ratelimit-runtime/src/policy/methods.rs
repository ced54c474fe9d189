use std::{fmt, sync::Arc};

use axum::http::Method;

static STANDARD: [Method; 9] = {
    use Method as M;
    [M::GET, M::HEAD, M::POST, M::PUT, M::PATCH, M::DELETE, M::OPTIONS, M::TRACE, M::CONNECT]
};

/// The place of one of HTTP's own methods among them. A client can invent others without end.
pub(crate) fn standard_method(method: &Method) -> Option<usize> {
    STANDARD.iter().position(|known| known == method)
}

/// The methods that a limit applies to, in order.
#[derive(Clone, Debug)]
pub(crate) struct Methods(Arc<[Method]>);

impl Methods {
    pub fn new(methods: impl IntoIterator<Item = Method>) -> Self {
        let mut methods: Vec<_> = methods.into_iter().collect();
        methods.sort_by(|one, other| one.as_str().cmp(other.as_str()));
        methods.dedup();
        Self(methods.into())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, method: &Method) -> bool {
        self.0.contains(method) || method == Method::HEAD && self.0.contains(&Method::GET)
    }
}

impl fmt::Display for Methods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Method::as_str).collect::<Vec<_>>().join(", "))
    }
}
