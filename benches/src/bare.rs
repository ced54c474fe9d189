//! The least that a limiting layer can do: hold a limiter, and ask it about an IPv4 peer.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Poll},
};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures_util::future::{Either, Ready, ok};
use ratelimit_runtime::{KeyedLimiter, Limit};
use tower::{Service, layer::layer_fn};

#[derive(Clone)]
struct Bare<S>(Arc<KeyedLimiter<u32>>, S);

pub fn under_bare_layer(limit: Limit) -> Router {
    let limiter = Arc::new(KeyedLimiter::new(limit).unwrap());
    crate::routes().layer(layer_fn(move |inner| Bare(limiter.clone(), inner))).with_state(())
}

impl<S: Service<Request, Response = Response>> Service<Request> for Bare<S> {
    type Response = Response;
    type Error = S::Error;
    type Future = Either<S::Future, Ready<Result<Response, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.1.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        match request.extensions().get::<ConnectInfo<SocketAddr>>().map(|peer| peer.0.ip()) {
            Some(IpAddr::V4(peer)) if self.0.try_acquire(&peer.to_bits()).is_ok() => {
                Either::Left(self.1.call(request))
            }
            _ => Either::Right(ok(StatusCode::TOO_MANY_REQUESTS.into_response())),
        }
    }
}
