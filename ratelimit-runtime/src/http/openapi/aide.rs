use std::marker::PhantomData;

use aide::{
    OperationInput, OperationOutput,
    generate::GenContext,
    openapi::{Operation, ReferenceOr, Response, StatusCode},
    operation::OperationHandler,
};

use super::refusal;
use crate::{
    http::{ClientIp, Endpoint},
    limiter::Reservation,
    rejection::Rejection,
};

const STATUS: u16 = 429;

/// A handler's inputs `I`, and its limit.
#[derive(Debug)]
pub struct WithLimit<I, const IS_LIMITED: bool>(PhantomData<I>);

impl<F, I, O, const IS_LIMITED: bool> OperationHandler<WithLimit<I, IS_LIMITED>, O>
    for Endpoint<F, IS_LIMITED>
where
    F: OperationHandler<I, O>,
    I: OperationInput,
    O: OperationOutput,
{
}

impl<I: OperationInput, const IS_LIMITED: bool> OperationInput for WithLimit<I, IS_LIMITED> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        I::operation_input(context, operation);
        if IS_LIMITED {
            document(operation);
        }
    }

    fn inferred_early_responses(
        context: &mut GenContext,
        operation: &mut Operation,
    ) -> Vec<(Option<u16>, Response)> {
        I::inferred_early_responses(context, operation)
    }
}

impl OperationOutput for Rejection {
    type Inner = Self;

    fn operation_response(_: &mut GenContext, _: &mut Operation) -> Option<Response> {
        refusal()
    }

    /// aide would report a conflict if this were returned for a handler that has an attribute too.
    fn inferred_responses(_: &mut GenContext, operation: &mut Operation) -> Vec<(Option<u16>, Response)> {
        document(operation);
        Vec::new()
    }
}

impl OperationInput for ClientIp {}
impl OperationInput for Reservation {}

fn document(operation: &mut Operation) {
    let responses = &mut operation.responses.get_or_insert_default().responses;
    responses.extend(refusal().map(|it| (StatusCode::Code(STATUS), ReferenceOr::Item(it))));
}
