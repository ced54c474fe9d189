use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use axum::body::{Body, Bytes, HttpBody};
use http_body::{Frame, SizeHint};
use smallvec::SmallVec;

use crate::store::Lease;

/// Keeps concurrency permits until `body` ends, fails or is dropped.
pub(super) fn hold_until_end(body: &mut Body, permits: SmallVec<[Lease; 1]>) {
    if !permits.is_empty() && !body.is_end_stream() {
        *body = Body::new(Holding { body: std::mem::take(body), permits });
    }
}

struct Holding {
    body: Body,
    permits: SmallVec<[Lease; 1]>,
}

impl HttpBody for Holding {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if !matches!(frame, Some(Ok(_))) || self.body.is_end_stream() {
            self.permits.clear();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
