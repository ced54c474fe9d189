//! What the crate and its attributes add to a build.

use std::{collections::BTreeSet, fmt::Write, fs, path::Path, process::Command, time::Instant};

use ratelimit_benches::*;

const HANDLERS: usize = 200;

fn cargo(project: &Path, arguments: &str) -> (f64, String) {
    let start = Instant::now();
    let output = Command::new("cargo").args(arguments.split(' ')).current_dir(project).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    (start.elapsed().as_secs_f64(), String::from_utf8(output.stdout).unwrap())
}

/// An app whose first handler differs with each `edit`.
fn source(is_limited: bool, edit: usize) -> String {
    let (list, attribute) = if is_limited {
        (
            "ratelimit_runtime::policies![\"api\", \"login\"];",
            "#[ratelimit_runtime::enable_rate_limiting(\"api\")]",
        )
    } else {
        ("", "")
    };
    let mut source = format!(
        "use axum::{{Json, Router, extract::{{Path, State}}, http::StatusCode, routing::post}};\n{list}\n"
    );
    let mut routes = String::new();
    for n in 0..HANDLERS {
        let bound = if n == 0 { 1000 + edit } else { n };
        writeln!(
            source,
            "{attribute} async fn handler{n}(State(base): State<usize>, Path(id): Path<usize>, Json(names): Json<Vec<String>>) \
             -> Result<Json<Vec<String>>, StatusCode> {{ if id > base + {bound} {{ return Err(StatusCode::NOT_FOUND); }} \
             Ok(Json(names.iter().map(|name| format!(\"{{name}} {{id}}\")).collect())) }}"
        )
        .unwrap();
        write!(routes, "app = app.route(\"/{n}/{{id}}\", post(handler{n}));").unwrap();
    }
    format!("{source}\npub fn app() -> Router<usize> {{ let mut app = Router::new(); {routes} app }}")
}

pub fn run() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let projects = [false, true].map(|is_limited| {
        let project = tempfile::tempdir().unwrap();
        let ours = if is_limited { format!("ratelimit-runtime = {{ path = {:?} }}", root.join("ratelimit-runtime")) } else { String::new() };
        let manifest = format!("[package]\nname = 'app'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n[dependencies]\naxum = '0.8'\ntokio = {{ version = '1', features = ['full'] }}\n{ours}");
        fs::write(project.path().join("Cargo.toml"), manifest).unwrap();
        fs::write(project.path().join("lib.rs"), "").unwrap();
        cargo(project.path(), "fetch");
        (is_limited, project)
    });
    let crates = projects.each_ref().map(|(_, project)| {
        let (_, tree) = cargo(project.path(), "tree --edges normal,build --prefix none");
        tree.lines().map(|line| line.split(" (").next()).collect::<BTreeSet<_>>().len() - 1
    });
    let clean = projects.each_ref().map(|(_, project)| cargo(project.path(), "build").0);
    let checks = projects.iter().map(|(is_limited, project)| {
        let mut edits = 0..;
        Box::new(move || {
            fs::write(project.path().join("lib.rs"), source(*is_limited, edits.next().unwrap())).unwrap();
            cargo(project.path(), "check").0
        }) as Runner<'_>
    });
    let checks = race(9, checks.collect());

    heading("Building, with default features", &["Measure", "axum and tokio", "With this crate", "Added"]);
    println!("| Crates | {} | {} | {} |", crates[0], crates[1], crates[1] - crates[0]);
    println!("| Clean debug build (s) | {:.1} | {:.1} | {:.1} |", clean[0], clean[1], clean[1] - clean[0]);
    println!(
        "| Incremental `cargo check`, {HANDLERS} handlers (s) | {:.2} | {:.2} | {:.0}% |",
        checks[0],
        checks[1],
        (checks[1] / checks[0] - 1.0) * 100.0
    );
}
