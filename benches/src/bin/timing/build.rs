//! What the crate and its attributes add to a build.

use std::{collections::BTreeSet, fmt::Write, fs, path::Path, process::Command, time::Instant};

use ratelimit_benches::*;
use tempfile::TempDir;

const HANDLERS: usize = 200;

fn cargo(project: &Path, arguments: &str) -> (f64, String) {
    let start = Instant::now();
    let output = Command::new("cargo").args(arguments.split(' ')).current_dir(project).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    (start.elapsed().as_secs_f64(), String::from_utf8(output.stdout).unwrap())
}

/// What an app adds to axum and tokio: a dependency, items at its root, and text before each handler.
struct Addition {
    dependency: String,
    root: &'static str,
    before_handler: &'static str,
}

fn additions() -> [(&'static str, Addition); 4] {
    let addition = |dependency: &str, root, before_handler| Addition {
        dependency: dependency.into(),
        root,
        before_handler,
    };
    let ours = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("ratelimit-runtime");
    [
        ("Nothing", addition("", "", "")),
        (
            "Our attribute",
            addition(
                &format!("ratelimit-runtime = {{ path = {ours:?} }}"),
                "ratelimit_runtime::policies![\"api\", \"login\"];",
                "#[ratelimit_runtime::enable_rate_limiting(\"api\")]",
            ),
        ),
        (
            "`inventory::submit!` alone",
            addition(
                "inventory = '0.3'",
                "struct Listed; inventory::collect!(Listed);",
                "inventory::submit!(Listed);",
            ),
        ),
        ("`tracing::instrument`", addition("tracing = '0.1'", "", "#[tracing::instrument(skip_all)]")),
    ]
}

/// An app whose first handler differs with each `edit`.
fn source(Addition { root, before_handler, .. }: &Addition, edit: usize) -> String {
    let mut source = format!(
        "use axum::{{Json, Router, extract::{{Path, State}}, http::StatusCode, routing::post}};\n{root}\n"
    );
    let mut routes = String::new();
    for n in 0..HANDLERS {
        let bound = if n == 0 { 1000 + edit } else { n };
        writeln!(
            source,
            "{before_handler} async fn handler{n}(State(base): State<usize>, Path(id): Path<usize>, Json(names): Json<Vec<String>>) \
             -> Result<Json<Vec<String>>, StatusCode> {{ if id > base + {bound} {{ return Err(StatusCode::NOT_FOUND); }} \
             Ok(Json(names.iter().map(|name| format!(\"{{name}} {{id}}\")).collect())) }}"
        )
        .unwrap();
        write!(routes, "app = app.route(\"/{n}/{{id}}\", post(handler{n}));").unwrap();
    }
    format!("{source}\npub fn app() -> Router<usize> {{ let mut app = Router::new(); {routes} app }}")
}

fn project(Addition { dependency, .. }: &Addition) -> TempDir {
    let project = tempfile::tempdir().unwrap();
    let manifest = format!(
        "[package]\nname = 'app'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n\
         [dependencies]\naxum = '0.8'\ntokio = {{ version = '1', features = ['full'] }}\n{dependency}"
    );
    fs::write(project.path().join("Cargo.toml"), manifest).unwrap();
    fs::write(project.path().join("lib.rs"), "").unwrap();
    cargo(project.path(), "fetch");
    project
}

pub fn run() {
    let additions = additions();
    let projects = additions.each_ref().map(|(_, addition)| project(addition));
    let without_and_with = [projects[0].path(), projects[1].path()];
    let crates = without_and_with.map(|project| {
        let (_, tree) = cargo(project, "tree --edges normal,build --prefix none");
        tree.lines().map(|line| line.split(" (").next()).collect::<BTreeSet<_>>().len() - 1
    });
    let clean = without_and_with.map(|project| cargo(project, "build").0);
    heading("Building, with default features", &["Measure", "axum and tokio", "With this crate", "Added"]);
    println!("| Crates | {} | {} | {} |", crates[0], crates[1], crates[1] - crates[0]);
    println!("| Clean debug build (s) | {:.1} | {:.1} | {:.1} |", clean[0], clean[1], clean[1] - clean[0]);

    let checks = additions.iter().zip(&projects).map(|((_, addition), project)| {
        let mut edits = 0..;
        Box::new(move || {
            fs::write(project.path().join("lib.rs"), source(addition, edits.next().unwrap())).unwrap();
            cargo(project.path(), "check").0
        }) as Runner<'_>
    });
    let checks = race(15, checks.collect());
    heading("Incremental `cargo check`", &[&format!("On each of {HANDLERS} handlers"), "Seconds", "Added"]);
    for ((name, _), check) in additions.iter().zip(&checks) {
        println!("| {name} | {check:.2} | {:.0}% |", (check / checks[0] - 1.0) * 100.0);
    }
}
