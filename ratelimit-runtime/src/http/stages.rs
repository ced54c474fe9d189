//! A handler's checkpoint in two stages: before its extractors, and after them for the limits that
//! need an argument. It is one admission, so all pass or refuse together.

use std::{any::Any, future::ready};

use axum::{extract::Request, response::Response};
use smallvec::SmallVec;

use super::{
    function::{Extracted, Invocation},
    future::{HandlerFuture, ResponseFuture},
    pass::{record, surroundings},
    response::respond,
};
use crate::{
    limiter::{Admission, Checkpoint, Claims, Postponed, Stage, Subject, Supplied},
    policy::Takes,
};

/// Works out each attribute's `key` and `cost` from the handler's arguments.
pub type Supplier = fn(&[&dyn Any]) -> SmallVec<[Supplied; 2]>;

/// A handler, without its types, so that what follows is compiled once.
pub(super) struct Staged {
    pub takes: Takes,
    pub supplier: Option<Supplier>,
    pub extract: Box<dyn FnOnce(Request) -> HandlerFuture<Extracted> + Send>,
}

pub(super) fn pass_in_stages(
    checkpoint: Checkpoint<'static>,
    gave_up: bool,
    request: Request,
    handler: Staged,
) -> HandlerFuture<Response> {
    Box::pin(async move {
        let ((mut head, body), mut postponed) = (request.into_parts(), Postponed::new(handler.takes));
        let mut admission =
            Admission::new(&checkpoint, Claims::new(), surroundings(&checkpoint, None, &mut head));
        let subject = &mut Subject::new(&mut head, Stage::BeforeExtractors(&mut postponed));
        if let Err(rejection) = admission.advance(Claims::new(), gave_up, subject).await {
            return respond(rejection, head).await;
        }
        if !postponed.is_any {
            let settlement =
                record(checkpoint, admission.conclude(&mut Subject::new(&mut head, Stage::Only)), &mut head);
            let extracted = (handler.extract)(Request::from_parts(head, body));
            return ResponseFuture::new(async { finish(extracted.await).await }, settlement).await;
        }

        // An extractor may take the request apart, so the limits keep a copy.
        let earlier = admission.suspend();
        let mut extracted = (handler.extract)(Request::from_parts(head.clone(), body)).await;
        let supplied;
        let stage = match &mut extracted {
            Ok(arguments) => {
                supplied = handler.supplier.map(|supply| supply(&arguments.all())).unwrap_or_default();
                Stage::AfterExtractors {
                    postponed: &mut postponed,
                    arguments: &mut **arguments,
                    supplied: &supplied,
                }
            }
            Err(_) => Stage::TurnedAway(&mut postponed),
        };
        let subject = &mut Subject::new(&mut head, stage);
        if let Err(rejection) = admission.advance(earlier, false, subject).await {
            return respond(rejection, head).await;
        }
        let claims = admission.conclude(subject);
        let settlement = record(checkpoint, claims, &mut head);
        ResponseFuture::new(finish(extracted), settlement).await
    })
}

fn finish(extracted: Extracted) -> HandlerFuture<Response> {
    extracted.map_or_else(|rejection| Box::pin(ready(rejection)) as _, Invocation::call)
}
