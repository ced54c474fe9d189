//! Checks policy names at compile time.

/// Declares every policy name that this crate's handlers may use, so that any other is a compile
/// error. It goes at the crate root.
///
/// `build` also checks that each of these names has a policy.
///
/// ```standalone_crate
/// ratelimit_runtime::policies!["login", "api"];
/// # fn main() {}
/// ```
#[macro_export]
#[expect(clippy::crate_in_macro_def, reason = "the caller's crate is meant")]
macro_rules! policies {
    ($($name:expr),* $(,)?) => {
        #[doc(hidden)]
        #[allow(dead_code)]
        const __RATELIMIT_POLICIES: $crate::__private::Names = $crate::__private::Names {
            names: ::core::option::Option::Some(&[$($name),*]),
            place: ::core::concat!(::core::module_path!(), " ", ::core::line!(), " ", ::core::column!()),
        };
        const _: () = {
            let __own = __RATELIMIT_POLICIES.place;
            #[allow(unused_imports, clippy::wildcard_imports)]
            {
                use $crate::__private::unlisted::*;
                {
                    use crate::*;
                    ::core::assert!(
                        $crate::__private::same(__RATELIMIT_POLICIES.place, __own),
                        "`policies!` belongs at the crate root (main.rs or lib.rs), outside any function",
                    );
                }
            }
        };
        $crate::__private::inventory::submit! {
            $crate::__private::NameList {
                names: &[$($name),*],
                module: ::core::module_path!(),
                file: ::core::file!(),
                line: ::core::line!(),
            }
        }
    };
}

/// What `policies!` leaves at the crate root.
#[derive(Debug)]
pub struct Names {
    pub names: Option<&'static [&'static str]>,
    pub place: &'static str,
}

/// Imported around `use crate::*`, which hides it in a crate that has `policies!`.
pub mod unlisted {
    pub const __RATELIMIT_POLICIES: super::Names = super::Names { names: None, place: "" };
}

/// The compile error for a policy name that is not among `names`.
#[must_use]
pub const fn objection(names: Option<&[&str]>, name: &str) -> Option<Message> {
    let Some(names) = names else { return None };
    let mut index = 0;
    while index < names.len() {
        if same(names[index], name) {
            return None;
        }
        index += 1;
    }
    let mut message = Message { bytes: [0; Message::ROOM], length: 0 };
    message.push(&["unknown rate limit policy \"", name, "\"; `policies!` declares"]);
    if names.is_empty() {
        message.push(&[" none"]);
    }
    index = 0;
    while index < names.len() && message.push(&[if index == 0 { " \"" } else { ", \"" }, names[index], "\""])
    {
        index += 1;
    }
    Some(message)
}

#[must_use]
pub const fn same(one: &str, other: &str) -> bool {
    let (one, other) = (one.as_bytes(), other.as_bytes());
    let mut index = 0;
    while one.len() == other.len() && index < one.len() && one[index] == other[index] {
        index += 1;
    }
    one.len() == other.len() && index == one.len()
}

/// Text that is put together at compile time, where nothing can be formatted.
#[derive(Debug)]
pub struct Message {
    bytes: [u8; Self::ROOM],
    length: usize,
}

impl Message {
    const ROOM: usize = 2048;

    /// Appends the pieces, and says whether they all fitted.
    const fn push(&mut self, mut pieces: &[&str]) -> bool {
        while let [piece, rest @ ..] = pieces {
            let Some((space, _)) = self.bytes.split_at_mut(self.length).1.split_at_mut_checked(piece.len())
            else {
                return false;
            };
            space.copy_from_slice(piece.as_bytes());
            self.length += piece.len();
            pieces = rest;
        }
        true
    }

    #[must_use]
    pub const fn as_str(&self) -> &str {
        match str::from_utf8(self.bytes.split_at(self.length).0) {
            Ok(text) => text,
            Err(_) => "unknown rate limit policy",
        }
    }
}
