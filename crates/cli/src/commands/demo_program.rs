//! The CUDA program of `demo` and `doctor`: it draws the Mandelbrot set, and checks every point against the CPU.
//! It finds `libcuda.so.1` as any program does, and uses nothing but the driver's public calls.

use std::ffi::{CStr, c_void};
use std::process::ExitCode;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use outboard_worker::{Driver, check};

use crate::output::line;

const PTX: &str = concat!(include_str!("demo.ptx"), "\0");
const COLUMNS: i32 = 72;
const ROWS: i32 = 21;
const STEPS: i32 = 100;
const BLOCK: u32 = 128;
const ONE: i32 = 1 << 12;

#[derive(clap::Args)]
pub struct Args {}

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct Point {
    c: [i32; 2],
    z: [i32; 2],
    steps: i32,
}

impl Point {
    fn step(self) -> Point {
        let Point { c, z: [x, y], steps } = self;
        if x * x + y * y > 4 * ONE * ONE {
            return self;
        }
        Point { c, z: [((x * x - y * y) >> 12) + c[0], ((x * y) >> 11) + c[1]], steps: steps + 1 }
    }

    fn shade(&self) -> char {
        let shades = [(4, ' '), (6, '.'), (9, ':'), (16, '+'), (STEPS - 1, '*')];
        shades.iter().find(|(most, _)| self.steps <= *most).map_or('#', |(_, shade)| *shade)
    }
}

pub fn run(_: Args) -> Result<ExitCode> {
    let point = |index: i32| {
        let (column, row) = (index % COLUMNS, index / COLUMNS - ROWS / 2);
        Point { c: [column * 3 * ONE / COLUMNS - 9 * ONE / 4, row * 7 * ONE / (3 * ROWS)], z: [0, 0], steps: 0 }
    };
    let mut points: Vec<Point> = (0..COLUMNS * ROWS).map(point).collect();
    let expected: Vec<Point> = points.iter().map(|&point| (0..STEPS).fold(point, |point, _| point.step())).collect();

    let name = compute(drop_in_driver()?, &mut points)?;

    let wrong = points.iter().zip(&expected).filter(|(got, expected)| got != expected).count();
    ensure!(wrong == 0, "{wrong} of {} points differ from the CPU's", points.len());
    for row in points.chunks(COLUMNS as usize) {
        line(row.iter().map(Point::shade).collect::<String>().trim_end())?;
    }
    line(format!("\n{STEPS} kernel launches on \"{name}\": all {} points match the CPU's.", points.len()))?;
    Ok(ExitCode::SUCCESS)
}

/// Whichever `libcuda.so.1` the loader finds.
pub fn drop_in_driver() -> Result<&'static Driver> {
    // SAFETY: loading runs the library's constructors, which is what any CUDA program does.
    let library = unsafe { libloading::Library::new("libcuda.so.1") }.context("cannot load libcuda.so.1")?;
    let library = &*Box::leak(Box::new(library));
    // SAFETY: a library of that name implements `cuda.h`, and it is never unloaded.
    Ok(unsafe { Driver::from_symbols(|name| library.get::<*const c_void>(name).ok().map(|it| *it)) })
}

/// Returns the GPU's name.
fn compute(driver: &Driver, points: &mut [Point]) -> Result<String> {
    macro_rules! call {
        ($name:ident($($argument:expr),*)) => { check(stringify!($name), (driver.$name)($($argument),*))? };
    }
    let (mut device, mut context, mut module, mut kernel) = (0, null_mut(), null_mut(), null_mut());
    let (mut name, mut memory, mut count, len_bytes) = ([0u8; 256], 0u64, points.len() as u32, size_of_val(points));
    // SAFETY: the pointers are to locals and to `points`, with their own lengths; the kernel takes these parameters.
    unsafe {
        call!(cuInit(0));
        call!(cuDeviceGet(&mut device, 0));
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device));
        call!(cuDevicePrimaryCtxRetain(&mut context, device));
        call!(cuCtxSetCurrent(context));
        call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()));
        call!(cuModuleGetFunction(&mut kernel, module, c"step".as_ptr()));
        call!(cuMemAlloc_v2(&mut memory, len_bytes));
        call!(cuMemcpyHtoD_v2(memory, points.as_ptr().cast(), len_bytes));
        let (blocks, mut parameters) = (count.div_ceil(BLOCK), [(&raw mut memory).cast(), (&raw mut count).cast()]);
        for _ in 0..STEPS {
            call!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                BLOCK,
                1,
                1,
                0,
                null_mut(),
                parameters.as_mut_ptr(),
                null_mut()
            ));
        }
        call!(cuMemcpyDtoH_v2(points.as_mut_ptr().cast(), memory, len_bytes));
        call!(cuMemFree_v2(memory));
    }
    Ok(outboard_base::text::printable(&CStr::from_bytes_until_nul(&name)?.to_string_lossy()))
}
