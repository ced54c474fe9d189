//! Draws the manual's picture from the real algorithms. `PICTURE=overwrite` saves it anew.

use std::{collections::VecDeque, env, fmt::Write, fs, time::Duration};

use ratelimit_runtime::{Clock, KeyedLimiter, Limit};
use tokio::time::{Instant, sleep_until};

const WINDOW: Duration = Duration::from_secs(10);
const HANDLING: Duration = Duration::from_secs(2);

/// In tenths of a second: one request, a burst around the tenth second, and then steady traffic.
fn arrivals() -> impl Iterator<Item = u32> {
    [0].into_iter().chain((82..122).step_by(3)).chain((160..=300).step_by(10))
}

async fn admitted(limit: Limit) -> Vec<bool> {
    let limiter = KeyedLimiter::with_clock(limit, Clock::tokio()).unwrap();
    let (start, mut running, mut admitted) = (Instant::now(), VecDeque::new(), Vec::new());
    for tenths in arrivals() {
        sleep_until(start + tenths * Duration::from_millis(100)).await;
        running.retain(|(since, _): &(Instant, _)| since.elapsed() < HANDLING);
        let permit = limiter.try_acquire(&());
        admitted.push(permit.is_ok());
        running.extend(permit.map(|permit| (Instant::now(), permit)));
    }
    admitted
}

#[tokio::test(start_paused = true)]
async fn the_picture_shows_what_the_algorithms_do() -> std::fmt::Result {
    let limits = [
        Limit::fixed_window(5, WINDOW),
        Limit::sliding_window(5, WINDOW),
        Limit::token_bucket(5, WINDOW),
        Limit::concurrency(3),
    ];
    let x = |tenths: u32| 180 + tenths * 5 / 2;
    let mut svg = String::from(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 960 230' font-family='sans-serif' font-size='14'>\n\
         <rect width='960' height='230' fill='white'/>\n\
         <text x='180' y='22'>The same requests, each taking 2 s: a tall bar is admitted, and a short one refused</text>\n",
    );
    for second in (0..=30).step_by(5) {
        let x = x(second * 10);
        writeln!(
            svg,
            "<path d='M{x} 36V200' stroke='#ddd'/><text x='{x}' y='218' text-anchor='middle'>{second} s</text>"
        )?;
    }
    for (y, limit) in (70..).step_by(40).zip(limits) {
        writeln!(svg, "<text x='10' y='{}'>{limit}</text>", y - 7)?;
        for (tenths, is_admitted) in arrivals().zip(admitted(limit).await) {
            let (height, colour) = if is_admitted { (24, "#0a66b2") } else { (7, "#d1580a") };
            writeln!(svg, "<path d='M{} {y}v-{height}' stroke='{colour}' stroke-width='5'/>", x(tenths))?;
        }
    }
    svg.push_str("</svg>\n");
    if env::var("PICTURE").is_ok_and(|mode| mode == "overwrite") {
        fs::write("docs/algorithms.svg", &svg).unwrap();
    }
    assert_eq!(fs::read_to_string("docs/algorithms.svg").unwrap(), svg);
    Ok(())
}
