//! Builds other crates against this one, as users do.
#![allow(dead_code, reason = "it uses only part of the shared module")]

#[path = "external/process.rs"]
mod process;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::LazyLock,
};

use crate::process::{Process, free_port, output};

const README: &str = include_str!("../README.md");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn scratch() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("projects")
}

/// Both crates as `cargo package` makes them, unpacked.
static PACKAGED: LazyLock<PathBuf> = LazyLock::new(|| {
    let packaged = scratch().join("packaged");
    let _ = fs::remove_dir_all(&packaged);
    let package = "package --allow-dirty --no-verify --exclude-lockfile -p ratelimit-macros -p ratelimit-runtime --target-dir";
    output(Command::new(env!("CARGO")).current_dir(ROOT).args(package.split(' ')).arg(&packaged));
    for name in ["ratelimit-macros", "ratelimit-runtime"] {
        let archive = format!("package/{name}-{}.crate", env!("CARGO_PKG_VERSION"));
        fs::create_dir(packaged.join(name)).unwrap();
        output(Command::new("tar").current_dir(&packaged).args([
            "-xmzf",
            &archive,
            "--strip-components=1",
            "-C",
            name,
        ]));
    }
    packaged
});

struct Project {
    name: &'static str,
    folder: PathBuf,
}

impl Project {
    /// A crate with axum, tokio and `dependencies`, in which `OURS` is the packaged crate.
    fn new(name: &'static str, dependencies: &str, files: &[(&str, &str)]) -> Self {
        let manifest = format!(
            "[workspace]\n[package]\nname = '{name}'\nedition = '2024'\n\
             [patch.crates-io]\nratelimit-macros = {{ path = '../packaged/ratelimit-macros' }}\n\
             [dependencies]\naxum = '0.8'\ntokio = {{ version = '1', features = ['full'] }}\n{dependencies}"
        );
        let project = Self { name, folder: scratch().join(name) };
        let lock = fs::read_to_string(Path::new(ROOT).join("Cargo.lock")).unwrap();
        for (path, text) in [("Cargo.toml", &*manifest), ("Cargo.lock", &lock)].iter().chain(files) {
            project.write(path, text);
        }
        project
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.folder.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("OURS", &format!("path = '{}/ratelimit-runtime'", PACKAGED.display())))
            .unwrap();
    }

    fn cargo(&self, arguments: &str) -> Output {
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .current_dir(&self.folder)
            .env("CARGO_TARGET_DIR", scratch().join("target"))
            .env("CARGO_TERM_COLOR", "never");
        cargo.args(arguments.split(' ')).arg("--quiet").output().unwrap()
    }

    #[track_caller]
    fn assert_prints(&self, arguments: &str, expected: &str) {
        let Output { stdout, stderr, .. } = self.cargo(arguments);
        let printed = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert!(
            printed.contains(expected),
            "`cargo {arguments}` in {} printed\n{printed}\nand not\n{expected}",
            self.name
        );
    }
}

fn readme_blocks(language: &str) -> impl Iterator<Item = &str> {
    let blocks = README.split("```").skip(1).step_by(2).filter(move |block| block.starts_with(language));
    blocks.map(|block| block.split_once('\n').unwrap().1)
}

#[test]
fn the_readmes_program_runs_from_the_package_and_fails_as_shown() {
    let port = free_port();
    let program = readme_blocks("rust").next().unwrap().replace("3000", &port.to_string());
    let project = Project::new("app", "ratelimit-runtime = { OURS }", &[("src/main.rs", &program)]);
    let built = project.cargo("build");
    assert!(built.status.success() && built.stderr.is_empty(), "{}", String::from_utf8_lossy(&built.stderr));
    let server = Process::serving(&mut Command::new(scratch().join("target/debug/app")), port);
    let status = |method: &str, path: &str| {
        let url = format!("http://127.0.0.1:{port}{path}");
        output(Command::new("curl").args([
            "--noproxy",
            "*",
            "-so",
            "/dev/null",
            "-w",
            "%{http_code}",
            "-X",
            method,
            &url,
        ]))
    };
    assert_eq!([0; 6].map(|_| status("POST", "/login")), ["200", "200", "200", "200", "200", "429"]);
    assert_eq!(status("GET", "/health"), "200");
    drop(server);

    let misspelt = program.replace(r#"limiting("login")"#, r#"limiting("logn")"#);
    let unlisted = misspelt.replace("ratelimit_runtime::policies!", "// ");
    for (program, error) in [misspelt, unlisted].iter().zip(readme_blocks("text")) {
        project.write("src/main.rs", program);
        project.assert_prints("run", error);
    }
}

#[test]
fn a_handler_in_a_dependency_is_checked_in_every_kind_of_build() {
    let library = r#"
        mod private {
            #[axum::debug_handler]
            #[ratelimit_runtime::enable_rate_limiting("nowhere")]
            pub async fn hidden() {}
        }
        pub fn routes() -> axum::Router { axum::Router::new().route("/", axum::routing::get(private::hidden)) }"#;
    let program = "
        fn main() -> Result<(), ratelimit_runtime::BuildError> {
            let limiter = ratelimit_runtime::RateLimiter::builder().build()?;
            Ok(drop(library::routes().layer(limiter.layer())))
        }";
    let manifest = "[package]\nname = 'library'\nedition = '2021'\n[dependencies]\n\
                    axum = { version = '0.8', features = ['macros'] }\nratelimit-runtime = { OURS }";
    let files = [("src/main.rs", program), ("library/Cargo.toml", manifest), ("library/src/lib.rs", library)];
    let project =
        Project::new("linked", "ratelimit-runtime = { OURS }\nlibrary = { path = 'library' }", &files);
    // `debug_handler` does nothing unless it is itself built with debug assertions.
    let release = "run --release --config profile.release.build-override.debug-assertions=true --config profile.release.lto=";
    for build in
        ["run".into(), format!("{release}false"), format!("{release}'thin'"), format!("{release}'fat'")]
    {
        project.assert_prints(
            &build,
            r#"`library::private::hidden` (library/src/lib.rs:5) uses the policy "nowhere""#,
        );
    }
}

#[test]
fn two_renamed_versions_each_check_their_own_handlers_and_explain_a_500_without_a_subscriber() {
    let program = r#"
        #![forbid(unsafe_code)]
        #![deny(warnings)]
        use axum::handler::Handler;

        new::policies!["a", "b"];
        #[new::enable_rate_limiting("a", crate = new)]
        async fn first() {}
        #[old::enable_rate_limiting("b", crate = old)]
        async fn second() {}

        #[tokio::main]
        async fn main() {
            let new = new::RateLimiter::builder().policy("a", new::Policy::unlimited()).policy("b", new::Policy::unlimited());
            let old = old::RateLimiter::builder().policy("b", old::Policy::unlimited());
            let (new, old) = (new.build().unwrap().layer(), old.build().unwrap().layer());
            let request = || axum::extract::Request::default();
            let statuses = [
                first.layer(new.clone()).call(request(), ()).await.status(),
                second.layer(old).call(request(), ()).await.status(),
                second.layer(new).call(request(), ()).await.status(),
            ];
            println!("{statuses:?}");
        }"#;
    let project = Project::new(
        "versions",
        "new = { package = 'ratelimit-runtime', OURS }\nold = { package = 'ratelimit-runtime', path = 'old' }",
        &[("src/main.rs", program)],
    );
    let runtime = PACKAGED.join("ratelimit-runtime");
    let manifest = fs::read_to_string(runtime.join("Cargo.toml")).unwrap();
    project.write(
        "old/Cargo.toml",
        &manifest.replacen(
            &format!("\nversion = \"{}\"", env!("CARGO_PKG_VERSION")),
            "\nversion = \"0.0.1\"",
            1,
        ),
    );
    // An earlier run may have left files that are gone now.
    let _ = fs::remove_dir_all(project.folder.join("old/src"));
    output(Command::new("cp").arg("-r").arg(runtime.join("src")).arg(project.folder.join("old")));
    project.assert_prints("run", "[200, 200, 500]\nrate limiter: no limiter covers `versions::second`");
}

#[test]
fn an_app_with_extractors_typed_paths_utoipa_older_metrics_and_tonic_is_limited_per_user() {
    let dependencies = "
        ratelimit-runtime = { OURS, features = ['metrics', 'utoipa'] }
        axum-extra = { version = '0.12', features = ['typed-routing'] }
        metrics-exporter-prometheus = { version = '0.18', default-features = false }
        serde = { version = '1', features = ['derive'] }
        tonic = { version = '0.14', default-features = false, features = ['router', 'transport'] }
        tonic-health = '0.14'
        tower = { version = '0.5', features = ['util'] }
        utoipa = '6'";
    let project = Project::new("shop", dependencies, &[("src/main.rs", include_str!("data/shop/main.rs"))]);
    project.assert_prints(
        "run",
        "[200, 200, 429, 200, 429, 200]\nSome(ResourceExhausted)\nSome(true)\nSome(\"1\")\n",
    );
    assert!(!fs::read_to_string(project.folder.join("Cargo.lock")).unwrap().contains("shuttle"));
}
