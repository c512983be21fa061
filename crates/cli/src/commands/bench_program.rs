//! The CUDA program of `bench`: it measures a session as any program would meet it, and checks the bytes that it moves.

use std::ffi::CStr;
use std::process::ExitCode;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outboard_worker::check;
use serde::{Deserialize, Serialize};

use super::demo_program::drop_in_driver;

const PTX: &CStr = c".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n";
const LAUNCHES: u32 = 500;
/// Copies grow until one takes this long, so that a slow link is measured as quickly as a fast one.
const ENOUGH: Duration = Duration::from_secs(1);
const COPY_BYTES: [usize; 6] = [256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20];

#[derive(clap::Args)]
pub struct Args {}

#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    pub gpu: String,
    pub round_trip_seconds: f64,
    pub launch_seconds: f64,
    pub upload_bytes_per_second: f64,
    pub download_bytes_per_second: f64,
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn median(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < 3 || start.elapsed() < ENOUGH / 2 {
        samples.push(sample()?);
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

pub fn run(_: Args) -> Result<ExitCode> {
    let driver = drop_in_driver()?;
    macro_rules! call {
        ($name:ident($($argument:expr),*)) => {
            // SAFETY: every pointer below is to a local or a buffer of the length given, and the kernel has no parameters.
            check(stringify!($name), unsafe { (driver.$name)($($argument),*) })
        };
    }
    let (mut context, mut module, mut kernel, mut memory, mut name) =
        (null_mut(), null_mut(), null_mut(), 0, [0u8; 256]);
    call!(cuInit(0))?;
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, 0))?;
    call!(cuDevicePrimaryCtxRetain(&mut context, 0))?;
    call!(cuCtxSetCurrent(context))?;
    call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
    call!(cuModuleGetFunction(&mut kernel, module, c"nothing".as_ptr()))?;
    let launch = || call!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, null_mut(), null_mut(), null_mut()));
    let finish = || launch().and_then(|()| call!(cuCtxSynchronize()));

    let mut figures =
        Figures { gpu: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into(), ..Figures::default() };
    figures.round_trip_seconds = median(|| seconds(finish))?;
    let burst = || seconds(|| (0..LAUNCHES).try_for_each(|_| launch())).and_then(|time| finish().map(|()| time));
    figures.launch_seconds = median(burst)? / f64::from(LAUNCHES);

    // Noise, so that neither compression nor the server's cache can help.
    let mut state = u64::from_ne_bytes(outboard_base::random()?) | 1;
    let mut noise = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        state ^ state >> 32
    };
    let Some(&room) = COPY_BYTES.iter().rev().find(|bytes| call!(cuMemAlloc_v2(&mut memory, **bytes)).is_ok()) else {
        anyhow::bail!("the GPU has no memory left; try again when it has");
    };
    for len_bytes in COPY_BYTES.into_iter().filter(|bytes| *bytes <= room) {
        let (sent, mut back) = (Vec::from_iter((0..len_bytes / 8).map(|_| noise())), vec![1u64; len_bytes / 8]);
        let up = seconds(|| call!(cuMemcpyHtoD_v2(memory, sent.as_ptr().cast(), len_bytes)).and_then(|()| finish()))?;
        let down = seconds(|| call!(cuMemcpyDtoH_v2(back.as_mut_ptr().cast(), memory, len_bytes)))?;
        ensure!(back == sent, "the bytes came back changed");
        figures.upload_bytes_per_second = len_bytes as f64 / up;
        figures.download_bytes_per_second = len_bytes as f64 / down;
        if up.max(down) > ENOUGH.as_secs_f64() {
            break;
        }
    }
    crate::output::json(&figures).map(|()| ExitCode::SUCCESS)
}
