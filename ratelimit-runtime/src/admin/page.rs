//! The page, in one response that may load nothing else.

use std::hash::{BuildHasher, RandomState};

use axum::{
    http::header::CONTENT_SECURITY_POLICY,
    response::{Html, IntoResponse},
};

pub(super) async fn serve() -> impl IntoResponse {
    let nonce = format!("{:016x}", RandomState::new().hash_one(()));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let (style, script) = (include_str!("page/style.css"), include_str!("page/script.js"));
    let page = format!(include_str!("page/index.html"), nonce = nonce, style = style, script = script);
    ([(CONTENT_SECURITY_POLICY, policy)], Html(page))
}
