pub struct Api;

#[ratelimit_runtime::enable_rate_limiting("api")]
impl Default for Api {
    fn default() -> Self {
        Self
    }
}

fn main() {}
