//! The CUDA program of `bench`. It measures a session as any program would meet it, and checks the bytes that it moves.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::output;
use crate::sys::cuda::Gpu;

/// How many launches are timed together.
const LAUNCHES: u32 = 500;
/// Copies grow until one takes this long, so that a slow link is measured as quickly as a fast one.
const LONG_ENOUGH: Duration = Duration::from_secs(1);
const COPY_BYTES: [usize; 6] = [256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20];

/// The arguments of `outboard bench-program`.
#[derive(clap::Args)]
pub struct Args {}

/// What the program has measured. It prints this as JSON.
#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    /// The GPU's name.
    pub gpu: String,
    /// The time of one launch and a wait for it.
    pub round_trip_seconds: f64,
    /// The time that a launch takes the calling thread.
    pub launch_seconds: f64,
    /// The rate of the largest upload.
    pub upload_bytes_per_second: f64,
    /// The rate of the largest download.
    pub download_bytes_per_second: f64,
}

/// Measures the first GPU, and prints the figures.
pub fn run(_: Args) -> Result<ExitCode> {
    let gpu = Gpu::open()?;
    let kernel = gpu.load_empty_kernel()?;
    let launch_and_wait = || {
        gpu.launch_empty(&kernel)?;
        gpu.synchronize()
    };
    let time_launches = || {
        let time = seconds(|| (0..LAUNCHES).try_for_each(|_| gpu.launch_empty(&kernel)))?;
        launch_and_wait()?;
        Ok(time)
    };
    let mut figures = Figures {
        gpu: gpu.name.clone(),
        round_trip_seconds: median(|| seconds(launch_and_wait))?,
        launch_seconds: median(time_launches)? / f64::from(LAUNCHES),
        ..Figures::default()
    };

    let largest = COPY_BYTES.into_iter().rev().find_map(|bytes| Some((gpu.allocate(bytes).ok()?, bytes)));
    let (memory, room_bytes) = largest.context("the GPU has no memory left; try again when it has")?;
    let mut noise = Noise::new()?;
    for len_bytes in COPY_BYTES.into_iter().filter(|bytes| *bytes <= room_bytes) {
        let sent = noise.words(len_bytes / 8);
        // These pages are written before they are timed, so that the download does not pay for mapping them.
        let mut received = vec![1u64; sent.len()];
        let upload_seconds = seconds(|| {
            gpu.upload(&memory, sent.as_bytes())?;
            launch_and_wait()
        })?;
        let download_seconds = seconds(|| gpu.download(&memory, received.as_mut_bytes()))?;
        ensure!(received == sent, "the bytes came back changed");
        figures.upload_bytes_per_second = len_bytes as f64 / upload_seconds;
        figures.download_bytes_per_second = len_bytes as f64 / download_seconds;
        if upload_seconds.max(download_seconds) > LONG_ENOUGH.as_secs_f64() {
            break;
        }
    }
    output::json(&figures)?;
    Ok(ExitCode::SUCCESS)
}

/// A quick source of bytes with which neither compression nor the server's cache can help.
struct Noise {
    state: u64,
}

impl Noise {
    fn new() -> Result<Noise> {
        Ok(Noise { state: u64::from_ne_bytes(outboard_base::random()?) | 1 })
    }

    fn words(&mut self, count: usize) -> Vec<u64> {
        let mut words = Vec::with_capacity(count);
        for _ in 0..count {
            self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1);
            words.push(self.state ^ (self.state >> 32));
        }
        words
    }
}

/// Returns how long `work` takes.
fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

/// Takes samples for half a second, and at least three, and returns their median.
fn median(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    let start = Instant::now();
    let mut samples = Vec::new();
    while samples.len() < 3 || start.elapsed() < LONG_ENOUGH / 2 {
        samples.push(sample()?);
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}
