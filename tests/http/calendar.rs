//! Calendar quotas on the dates that are hard.

use std::time::SystemTime;

use axum::{Router, routing::get};
use ratelimit_runtime::{Builder, Clock, Config, Key, Limit, Period, Policy, QuotaHeaders, RateLimiter};
use tokio::time::sleep;

use crate::{
    builder,
    support::{Client, DAY, HOUR, SECOND, logs, ok},
};

fn at(time: &str) -> SystemTime {
    time.parse::<jiff::Timestamp>().unwrap().try_into().unwrap()
}

fn serve(now: &str, policy: Policy) -> (RateLimiter, Router) {
    let limiter =
        builder!().clock(Clock::tokio_at(at(now))).quota_headers(QuotaHeaders::XRateLimit).global(policy);
    let limiter = limiter.build().unwrap();
    (limiter.clone(), Router::new().route("/", get(ok)).layer(limiter.layer()))
}

/// A client that spends a quota of one is told each of `resets` in turn, and is admitted then and no sooner.
async fn assert_resets(app: &Router, now: &str, resets: &[&str]) {
    let mut now = at(now);
    for reset in resets {
        let (answers, wait) =
            ([app.get("/").await, app.get("/").await], at(reset).duration_since(now).unwrap());
        let unix = at(reset).duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs().to_string();
        assert_eq!((answers[0].status, answers[1].retry_after()), (200, Some(wait.as_secs())), "{reset}");
        assert!(
            answers.iter().all(|answer| answer.header("x-ratelimit-reset") == Some(&unix)),
            "{reset}: {answers:?}"
        );
        tokio::time::advance(wait.saturating_sub(SECOND)).await;
        assert_eq!(app.get("/").await.retry_after(), Some(1), "{reset}");
        sleep(SECOND).await;
        now = at(reset);
    }
}

#[tokio::test(start_paused = true)]
async fn each_period_ends_where_the_calendar_says() {
    let one = |period| Limit::calendar(1, period);
    let new_york = |period| one(period).time_zone("America/New_York");
    let cases: [(_, _, &[_]); 12] = [
        (
            one(Period::Hour).time_zone("Asia/Kolkata"),
            "2027-01-04T10:10Z",
            &["2027-01-04T10:30Z", "2027-01-04T11:30Z"],
        ),
        // The hour that comes twice is two.
        (new_york(Period::Hour), "2027-11-07T05:30Z", &["2027-11-07T06:00Z", "2027-11-07T07:00Z"]),
        // Days of 23 and of 25 hours, and one with no midnight.
        (new_york(Period::Day), "2027-03-13T12:00Z", &["2027-03-14T05:00Z", "2027-03-15T04:00Z"]),
        (new_york(Period::Day), "2027-11-06T12:00Z", &["2027-11-07T04:00Z", "2027-11-08T05:00Z"]),
        (
            one(Period::Day).time_zone("america/havana"),
            "2027-03-13T12:00Z",
            &["2027-03-14T05:00Z", "2027-03-15T04:00Z"],
        ),
        (one(Period::Week), "2027-01-03T23:00Z", &["2027-01-04T00:00Z", "2027-01-11T00:00Z"]),
        (one(Period::Week).starting_at(at("2020-01-03T09:30Z")), "2027-01-04T00:00Z", &["2027-01-08T09:30Z"]),
        (
            one(Period::Month).time_zone("Asia/Tokyo"),
            "2027-01-31T16:00Z",
            &["2027-02-28T15:00Z", "2027-03-31T15:00Z"],
        ),
        (
            one(Period::Month).starting_at(at("2026-08-31T00:00Z")),
            "2028-01-30T00:00Z",
            &["2028-01-31T00:00Z", "2028-02-29T00:00Z", "2028-03-31T00:00Z", "2028-04-30T00:00Z"],
        ),
        (
            new_york(Period::Month).starting_at(at("2030-07-01T02:00Z")),
            "2027-02-01T00:00Z",
            &["2027-03-01T03:00Z"],
        ),
        (one(Period::Year), "2027-12-31T23:59:58Z", &["2028-01-01T00:00Z", "2029-01-01T00:00Z"]),
        (
            one(Period::Year).starting_at(at("2024-02-29T00:00Z")),
            "2027-01-01T00:00Z",
            &["2027-02-28T00:00Z", "2028-02-29T00:00Z"],
        ),
    ];
    for (limit, now, resets) in cases {
        assert_resets(&serve(now, limit.per_ip()).1, now, resets).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_config_declares_one() {
    let (limiter, app) = serve("2027-02-01T00:00Z", Limit::fixed_window(9, HOUR).per_ip());
    let text = "[global]\nlimit = 1\nperiod = 'Month'\ntime_zone = 'Asia/Tokyo'\nstarting_at = 2026-01-31";
    limiter.reload(Config::from_toml(text).unwrap()).unwrap();
    assert_eq!(
        limiter.policies().policies[0].limits,
        ["calendar 1/month in Asia/Tokyo from 2026-01-31T00:00:00, per ip"]
    );
    assert_resets(&app, "2027-02-01T00:00Z", &["2027-02-27T15:00Z", "2027-03-30T15:00Z"]).await;
    for text in [
        "global.time_zone = 'UTC'",
        "global = { algorithm = 'calendar', window = '1d' }",
        "global.algorithm = 'calendar'",
    ] {
        let limiter = builder!()
            .global(Limit::fixed_window(9, 2 * HOUR).per_ip())
            .config(Config::from_toml(text).unwrap());
        assert!(limiter.build().unwrap_err().to_string().contains("calendar quota"), "{text}");
    }
    assert!(
        Config::from_toml("global.time_zone = 'Asia/Tokio'").unwrap_err().to_string().contains("Asia/Tokio")
    );
}

#[tokio::test(start_paused = true)]
async fn a_change_of_zone_moves_the_reset_and_gives_or_takes_no_period() {
    let by_query = Policy::plan(|request| {
        Limit::calendar(1, Period::Month).time_zone(request.uri.query().unwrap()).per_ip()
    });
    for (now, from, to, wait) in [
        ("2027-01-30T00:00Z", "UTC", "Asia/Tokyo", 39 * HOUR),
        ("2027-01-30T00:00Z", "Asia/Tokyo", "America/New_York", 53 * HOUR),
        // Tokyo is in February, and UTC is not.
        ("2027-01-31T16:00Z", "UTC", "Asia/Tokyo", 8 * HOUR),
        ("2027-01-31T16:00Z", "Asia/Tokyo", "UTC", (28 * DAY).checked_sub(HOUR).unwrap()),
    ] {
        let (_, app) = serve(now, by_query.clone());
        assert_eq!(app.get(&format!("/?{from}")).status().await, 200);
        assert_eq!(
            app.get(&format!("/?{to}")).await.retry_after(),
            Some(wait.as_secs()),
            "{now}: {from} to {to}"
        );
        tokio::time::advance(wait).await;
        assert_eq!(app.get(&format!("/?{to}")).passes_of(2).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_settlement_in_the_next_period_charges_more_there_and_refunds_nothing() {
    let (limiter, _) =
        serve("2027-01-31T23:59:59Z", Limit::calendar(100, Period::Month).per(Key::header("key")));
    let handle = limiter.handle("global").unwrap();
    let reserve = async |cost| handle.acquire_with_cost("ada", cost).await.unwrap();
    let (less, more) = (reserve(50).await, reserve(50).await);
    sleep(2 * SECOND).await;
    let unused = handle.usage("ada").await.unwrap().remove(0);
    assert_eq!((unused.used, unused.resets_at), (0, Some(at("2027-03-01T00:00Z"))));
    drop(reserve(20).await);
    less.settle(1);
    more.settle(57);
    assert_eq!(handle.usage("ada").await.unwrap()[0].used, 27);
}

#[tokio::test]
async fn a_quota_that_a_deploy_would_wipe_needs_a_store() {
    let real = || RateLimiter::builder().check_only(module_path!());
    let error = |builder: Builder| builder.build().err().map(|error| error.to_string()).unwrap_or_default();
    let daily = Limit::calendar(1, Period::Day).per_ip();
    assert!(error(real().global(daily.clone())).contains("each restart would wipe"));
    assert_eq!(
        error(real().global(daily.clone().local().and(Limit::calendar(1, Period::Hour).per_ip()))),
        ""
    );
    assert!(
        error(real().global(Limit::calendar(1, Period::Hour).time_zone("Mars").per_ip()))
            .contains(r#""Mars" is unknown"#)
    );

    let (limiter, logs) =
        (real().global(Policy::plan(move |_| daily.clone())).build().unwrap(), logs::capture());
    assert_eq!(Router::new().layer(limiter.layer()).get("/").times(2).await, [404, 429]);
    logs.only("each restart would wipe");
}

#[tokio::test(start_paused = true)]
async fn a_suspension_or_a_later_change_of_zone_lengthens_no_period() {
    let plan = Policy::plan(|request| match request.uri.query() {
        Some("suspended") => Limit::calendar(0, Period::Month).per_ip(),
        Some(zone) => Limit::calendar(1, Period::Day).time_zone(zone).per_ip(),
        None => Limit::calendar(1, Period::Month).starting_at(at("2026-01-15T00:00Z")).per_ip(),
    });
    for (now, statuses) in [("2027-01-10T00:00Z", [200, 429]), ("2027-01-28T00:00Z", [429, 429])] {
        let (_, app) = serve(now, plan.clone());
        assert_eq!((app.get("/").status().await, app.get("/?suspended").status().await), (200, 429));
        tokio::time::advance(10 * DAY).await;
        assert_eq!(app.get("/").times(2).await, statuses, "{now}");
    }
    let (_, app) = serve("2027-01-10T10:00Z", plan);
    assert_eq!(app.get("/?UTC").status().await, 200);
    tokio::time::advance(6 * HOUR).await;
    assert_eq!(app.get("/?Asia/Tokyo").await.retry_after(), Some(8 * 3600));
}
