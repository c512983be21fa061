//! The examples, as their instructions have them. `examples/check.py` runs PyTorch's too.

use crate::support::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

#[test]
fn k_means_over_three_servers_matches_the_cpu() {
    let world = World::new();
    let _pool = world.mixed_pool();
    for name in ["kmeans.cu", "kmeans.py"] {
        std::fs::copy(format!("{EXAMPLES}/kmeans/{name}"), world.path(name)).unwrap();
    }
    assert_eq!(world.build("kmeans.cu --shared").ok(), "Built libkmeans.so for sm_80, sm_90\n");
    for options in ["", "--points 3 --clusters 2"] {
        let out = world.outboard(&format!("run --gpus all -- python3 kmeans.py {options}")).ok();
        assert_has(&out, &["GPUs: 4\n", "The result matches the CPU's"]);
    }
}

#[test]
fn the_sweep_gives_the_cpus_losses() {
    let mut check = World::new().command(&format!("{EXAMPLES}/check.py"));
    check.current_dir(EXAMPLES).env_remove("TMPDIR").env("OUTBOARD_NVCC", nvcc());
    let out = check.args([OUTBOARD, "--simulate", "--only", "sweep", "--timeout", "80"]).ok();
    assert_has(&out, &["ok sweep", "1        0.5      0.417"]);
}
