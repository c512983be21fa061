//! The CUDA program of `demo` and `doctor`. It draws the Mandelbrot set, and checks every point against the CPU.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use outboard_base::text::printable;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::output::line;
use crate::sys::cuda::Gpu;

const COLUMNS: i32 = 72;
const ROWS: i32 = 21;
const STEPS: i32 = 100;
/// The number 1 in the fixed-point numbers of the iteration, with which the CPU and a GPU agree exactly.
const ONE: i32 = 1 << 12;

/// The arguments of `outboard demo-program`.
#[derive(clap::Args)]
pub struct Args {}

/// One point of the picture, laid out as the kernel has it.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
struct Point {
    c: [i32; 2],
    z: [i32; 2],
    steps: i32,
}

impl Point {
    /// Returns the point after one step of the iteration, as the kernel makes it.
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

/// Computes the picture on the GPU, checks it, and prints it.
pub fn run(_: Args) -> Result<ExitCode> {
    let point = |index: i32| {
        let column = index % COLUMNS;
        let row = index / COLUMNS - ROWS / 2;
        Point { c: [column * 3 * ONE / COLUMNS - 9 * ONE / 4, row * 7 * ONE / (3 * ROWS)], z: [0, 0], steps: 0 }
    };
    let mut points: Vec<Point> = (0..COLUMNS * ROWS).map(point).collect();
    let expected: Vec<Point> = points.iter().map(|&point| (0..STEPS).fold(point, |point, _| point.step())).collect();

    let name = compute(&mut points)?;

    let wrong = points.iter().zip(&expected).filter(|(got, expected)| got != expected).count();
    ensure!(wrong == 0, "{wrong} of {} points differ from the CPU's", points.len());
    for row in points.chunks(COLUMNS as usize) {
        line(row.iter().map(Point::shade).collect::<String>().trim_end())?;
    }
    line(format!("\n{STEPS} kernel launches on \"{name}\": all {} points match the CPU's.", points.len()))?;
    Ok(ExitCode::SUCCESS)
}

/// Takes all points through [`STEPS`] steps on the GPU, and returns the GPU's name.
fn compute(points: &mut [Point]) -> Result<String> {
    let gpu = Gpu::open()?;
    let kernel = gpu.load_mandelbrot_kernel()?;
    let memory = gpu.allocate(size_of_val(points))?;
    gpu.upload(&memory, points.as_bytes())?;
    for _ in 0..STEPS {
        gpu.launch_mandelbrot(&kernel, &memory)?;
    }
    gpu.download(&memory, points.as_mut_bytes())?;
    gpu.free(memory)?;
    Ok(printable(&gpu.name))
}
