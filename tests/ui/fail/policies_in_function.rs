fn main() {
    ratelimit_runtime::policies!["login"];
}
