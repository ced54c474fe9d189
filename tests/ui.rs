//! Each misuse gives one error, on the offending token. `TRYBUILD=overwrite` records them anew.

#[test]
fn misuse_is_one_clear_error() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("tests/ui/fail/*.rs");
    cases.pass("tests/ui/pass/*.rs");
}
