mod limits {
    ratelimit_runtime::policies!["login"];
}

fn main() {}
