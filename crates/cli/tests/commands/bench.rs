//! `outboard bench`.

use crate::world::{Run, World, assert_has, dead_port};

#[test]
fn bench_measures_a_link_and_explains_it() {
    let world = World::new();
    // Small, so that the copies are.
    let server = world.serve("server", "--simulate 1 --gpu-memory 32M --listen 127.0.0.1:0");
    let address = server.token("ada");
    let figures = world.outboard(&format!("bench --json --server {address}")).json();
    assert_eq!(figures["gpu"], "Simulated GPU");
    for name in ["round_trip_seconds", "launch_seconds", "upload_bytes_per_second", "download_bytes_per_second"] {
        assert!(figures[name].as_f64().is_some_and(|value| value > 0.0 && value.is_finite()), "{figures}");
    }
    assert_has(&server.outboard("bench").ok(), &["round trip", "upload", "MB/s", "Training:", "tokens a second"]);

    let (port, _held) = dead_port();
    let (start, fingerprint) = address.rsplit_once('/').unwrap();
    let dead = format!("{}:{port}/{fingerprint}", start.rsplit_once(':').unwrap().0);
    assert_has(&world.outboard(&format!("bench --server {dead}")).error(), &[&format!("127.0.0.1:{port}")]);
}
