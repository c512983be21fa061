//! llama.cpp's server, whose kernels the simulator runs. It has to be downloaded, so this runs only when asked for.

use std::process::Command;

use crate::HERE;
use crate::world::*;

const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/llama-1");

#[test]
#[ignore = "downloads llama.cpp"]
fn several_models_on_one_card_give_the_same_tokens_when_they_are_parked_between_requests() {
    assert!(Command::new(format!("{HERE}/fetch-llama")).arg(FOLDER).status().unwrap().success());
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let address = server.token("models --class interactive");
    let outboard = |arguments: &str| format!("{OUTBOARD} {arguments} --server {address}");
    let park_all = format!("{} $({} | awk 'NR > 1 {{ print $1 }}')", outboard("park"), outboard("ps"));
    let printed = world
        .command(&format!("{FOLDER}/python/bin/python"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/apps/llama.py"))
        .args("--width 128 --layers 2 --tokens 6 --models 2 --rounds 2".split(' '))
        .args(["--program", &format!("{FOLDER}/llama/bin/llama-server")])
        .args(["--direct", &format!("{OUTBOARD} run --simulate 1 --")])
        .args(["--through", &format!("{} --class interactive --", outboard("run")), "--between", &park_all])
        .ok();
    assert_has(&printed, &["4 passed, 0 failed"]);
    assert_eq!(printed.matches("Parked session").count(), 2, "{printed}");
}
