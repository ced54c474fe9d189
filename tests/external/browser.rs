//! The admin page in headless Chromium, by keyboard.

use std::{
    net::SocketAddr,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use axum::{Router, routing::get};
use ratelimit_runtime::{Key, Limit, RateLimiter};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::oneshot};

use crate::{
    process::{Process, free_port, output, wait_until},
    support::{Client, DAY, ok},
};

const ENTER: &str = "\u{e007}";
const ESCAPE: &str = "\u{e00c}";

/// A `WebDriver` session.
struct Browser {
    url: String,
    _driver: Process,
}

impl Browser {
    fn start() -> Self {
        let port = free_port();
        let driver = Process::serving(Command::new("chromedriver").arg(format!("--port={port}")), port);
        let mut browser = Self { url: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let mut args =
            vec!["--headless", "--disable-gpu", "--disable-dev-shm-usage", "--disable-component-update"];
        // Chromium will not run as root in its sandbox.
        args.extend((output(Command::new("id").arg("-u")).trim() == "0").then_some("--no-sandbox"));
        let options =
            json!({ "args": args, "mobileEmulation": { "deviceMetrics": { "width": 375, "height": 700 } } });
        let session = browser
            .send("", &json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } }));
        browser.url = format!("{}/{}", browser.url, session["sessionId"].as_str().unwrap());
        browser
    }

    fn send(&self, path: &str, body: &Value) -> Value {
        let url = format!("{}{path}", self.url);
        let answer =
            output(Command::new("curl").args(["-s", "--noproxy", "*", "--json", &body.to_string(), &url]));
        let value = serde_json::from_str::<Value>(&answer).unwrap()["value"].take();
        assert!(value["error"].is_null(), "{value}");
        value
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.send("/execute/sync", &json!({ "script": format!("return {expression}"), "args": [] }))
    }

    fn await_text(&self, selector: &str, text: &str) {
        let holds = format!("document.querySelector({selector:?}).innerText.includes({text:?})");
        wait_until(&holds, || self.evaluate(&holds) == true);
    }

    /// Moves the focus there, and types.
    fn press(&self, selector: &str, keys: &str) {
        self.evaluate(&format!("document.querySelector({selector:?}).focus()"));
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        let actions = json!([{ "type": "key", "id": "keyboard", "actions": strokes.collect::<Value>() }]);
        self.send("/actions", &json!({ "actions": actions }));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        drop(Command::new("curl").args(["-s", "--noproxy", "*", "-X", "DELETE", &self.url]).output());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_on_a_phone_sees_a_key_as_text_acts_on_it_and_hears_of_a_lost_server() {
    const MARKUP: &str = "<img src=x onerror=alert(1)>";
    let policy = Limit::fixed_window(2, DAY).per(Key::header("user").readable());
    let limiter = RateLimiter::builder().check_only(module_path!()).global(policy).build().unwrap();
    let is_signed_in = Arc::new(AtomicBool::new(true));
    let session = is_signed_in.clone();
    let admin = limiter.admin(move |_| session.load(Relaxed).then(|| "olga".into()));
    let app = Router::new().route("/", get(ok)).nest("/ops/limits", admin).layer(limiter.layer());
    let (listener, (stop, stopped)) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), oneshot::channel::<()>());
    let url = format!("http://{}/ops/limits", listener.local_addr().unwrap());
    let server = axum::serve(listener, app.clone().into_make_service_with_connect_info::<SocketAddr>());
    tokio::spawn(server.with_graceful_shutdown(async { drop(stopped.await) }).into_future());
    let passes = |user, count| app.get("/").header("user", user).passes_of(count);
    assert_eq!(passes(MARKUP, 5).await, 2);

    let browser = Browser::start();
    browser.send("/url", &json!({ "url": url }));
    browser.await_text("#most-refused", MARKUP);
    browser.await_text("#refused", "3");
    assert_eq!(
        browser.evaluate("[document.images.length, document.documentElement.scrollWidth]"),
        json!([0, 375])
    );

    browser.press("#most-refused button", ENTER);
    browser.await_text("#found", "Override");
    browser.press("[name=limit]", &format!("6{ENTER}"));
    browser.await_text("#rulings", "Limit 6");
    assert_eq!(passes(MARKUP, 9).await, 4);
    browser.press("#close", ESCAPE);

    browser.press("#typed", &format!("ann{ENTER}"));
    browser.await_text("#found", "ann");
    browser.press("[data-action=block] button", ENTER);
    browser.await_text("#found", "Blocked");
    assert_eq!(passes("ann", 1).await, 0);
    browser.press("[data-action=reset] button", ENTER);
    wait_until("the block is gone", || browser.evaluate("found.innerText.includes('Blocked')") == false);
    assert_eq!(passes("ann", 3).await, 2);

    is_signed_in.store(false, Relaxed);
    browser.await_text("#trouble", "you may not use this");
    stop.send(()).unwrap();
    browser.await_text("#trouble", "Lost the server: the server does not answer");
}
