//! For an attribute's `key` and `cost`, which borrow the handler's arguments.

use std::fmt::Display;

/// `(&Binding(name)).get()` copies what can be copied, so that a number reads as it does in the body.
#[derive(Debug)]
pub struct Binding<'a, T>(pub &'a T);

pub trait Copied<T> {
    fn get(&self) -> T;
}

impl<T: Copy> Copied<T> for Binding<'_, T> {
    fn get(&self) -> T {
        *self.0
    }
}

pub trait Borrowed<'a, T> {
    fn get(&self) -> &'a T;
}

impl<'a, T> Borrowed<'a, T> for &Binding<'a, T> {
    fn get(&self) -> &'a T {
        self.0
    }
}

#[diagnostic::on_unimplemented(message = "`{Self}` cannot be a key", label = "a key needs `Display`")]
pub trait KeyValue {
    fn text(&self) -> String;
}

#[diagnostic::do_not_recommend]
impl<T: Display + ?Sized> KeyValue for T {
    fn text(&self) -> String {
        self.to_string()
    }
}

#[diagnostic::on_unimplemented(message = "`{Self}` cannot be a cost", label = "a cost is a whole number")]
pub trait Cost {
    fn permits(self) -> u64;
}

/// One that is negative can never fit, so that it is refused rather than free.
#[diagnostic::do_not_recommend]
impl<T: TryInto<u64>> Cost for T {
    fn permits(self) -> u64 {
        self.try_into().unwrap_or(u64::MAX)
    }
}
