//! Makes a refusal by hand, which a handler returned, like any other.

use axum::{
    http::{
        header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER},
        request::Parts,
    },
    response::Response,
};

use super::{
    grpc,
    quota_headers::Final,
    response::{complete, respond},
};
use crate::{
    limiter::{Bookings, Checkpoint, Target, cover_route},
    rejection::Rejection,
};

/// What the layer keeps of a request, once its limiter has a handle.
pub(super) struct Relay {
    /// For `on_rejected`.
    head: Option<Box<Parts>>,
    grpc: Option<grpc::Call>,
}

impl Relay {
    #[inline]
    pub fn at(Checkpoint { config, target, .. }: &Checkpoint<'_>, head: &Parts) -> Option<Self> {
        (config.has_handles() && matches!(**target, Target::Global)).then(|| Self {
            head: config.has_responders.then(|| Box::new(head.clone())),
            grpc: grpc::Call::of(head),
        })
    }

    /// `returned` was made of `rejection`, and has been through the middleware further in.
    pub async fn restate(
        self,
        mut rejection: Rejection,
        mut returned: Response,
        passed: Bookings,
    ) -> Response {
        if let Some(key) = rejection.by_hand.take() {
            cover_route(&mut rejection, key, &passed).await;
        }
        returned.headers_mut().remove(RETRY_AFTER);
        returned.extensions_mut().remove::<Final>();
        let Some(head) = self.head.filter(|_| rejection.responder.is_some()) else {
            return complete(self.grpc.map_or(returned, |call| call.refusal(None, &rejection)), &rejection);
        };
        let mut response = respond(rejection, *head).await;
        let mut headers = std::mem::take(returned.headers_mut());
        for of_the_body in [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING] {
            headers.remove(of_the_body);
        }
        headers.extend(std::mem::take(response.headers_mut()));
        *response.headers_mut() = headers;
        response
    }
}
