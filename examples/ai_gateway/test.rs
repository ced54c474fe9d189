use std::{net::SocketAddr, path::Path, sync::atomic::Ordering::Relaxed};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    sync::oneshot,
};

use crate::{GENERATED, app};

const CUSTOMERS: [&str; 4] = ["pro-ada", "pro-bob", "free-cy", "free-dee"];

/// One life of the server, which ends once `clients` and all their requests have.
fn serving<T>(file: &Path, clients: impl AsyncFnOnce(SocketAddr) -> T) -> T {
    Runtime::new().unwrap().block_on(async {
        let (listener, (stop, stopped)) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), oneshot::channel::<()>());
        let address = listener.local_addr().unwrap();
        let server =
            axum::serve(listener, app(file).unwrap()).with_graceful_shutdown(async { drop(stopped.await) });
        let (server, outcome) = (tokio::spawn(server.into_future()), clients(address).await);
        drop(stop);
        server.await.unwrap().unwrap();
        outcome
    })
}

/// What a client read, if it hangs up after `patience` words.
async fn send(server: SocketAddr, customer: &str, (line, body): (&str, &str), patience: usize) -> String {
    let head = format!("{line} HTTP/1.1\r\nhost: test\r\nconnection: close\r\nx-api-key: {customer}\r\n");
    let request =
        format!("{head}content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let (mut socket, mut read) = (TcpStream::connect(server).await.unwrap(), Vec::new());
    socket.write_all(request.as_bytes()).await.unwrap();
    while words_in(&String::from_utf8_lossy(&read)) < patience
        && socket.read_buf(&mut read).await.unwrap() > 0
    {}
    String::from_utf8(read).unwrap()
}

fn words_in(response: &str) -> usize {
    response.matches("word\n").count()
}

#[test]
fn the_usage_is_what_was_served_through_hang_ups_and_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let (file, mut responses) = (folder.path().join("usage.db"), Vec::new());
    for _ in 0..2 {
        responses.extend(serving(&file, async |server| {
            let client = async |number: usize| {
                let chat =
                    format!(r#"{{"prompt": "{}", "max_tokens": 40}}"#, "word ".repeat(10 + number % 23));
                let patience = if number.is_multiple_of(5) { 3 } else { usize::MAX };
                (number % 4, send(server, CUSTOMERS[number % 4], ("POST /complete", &chat), patience).await)
            };
            join_all((0..200).map(client)).await
        }));
    }
    let used = serving(&file, async |server| {
        join_all(CUSTOMERS.map(async |customer| {
            let response = send(server, customer, ("GET /usage", ""), usize::MAX).await;
            let usage: serde_json::Value =
                serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
            assert_eq!(usage[1]["name"], "budget");
            usage[1]["used"].as_u64().unwrap()
        }))
        .await
    });

    assert_eq!(used.iter().sum::<u64>(), GENERATED.load(Relaxed));
    for (customer, used) in used.into_iter().enumerate() {
        let own = || responses.iter().filter(|(whose, _)| *whose == customer).map(|(_, response)| response);
        let with_status = |status| own().filter(|response| response[9..].starts_with(status)).count();
        assert!(used >= own().map(|response| words_in(response) as u64).sum());
        if CUSTOMERS[customer].starts_with("pro") {
            assert_eq!(with_status("200"), 100);
        } else {
            assert!(used <= 200 && with_status("402") > 0 && with_status("200") + with_status("402") == 100);
        }
    }
}
