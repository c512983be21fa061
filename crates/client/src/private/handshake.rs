//! The keyed hash by which CUDA's runtime checks that it talks to a driver. It covers addresses and ids of this process,
//! so it cannot be forwarded.

use md2::{Digest, Md2};
use zerocopy::IntoBytes;

use super::{HANDSHAKE, RUNTIME, TABLES};
use crate::prelude::*;
use crate::threads::this_thread;

const KEY: u128 = 0x146addae53a9a752aa0841360bf55a9f;
const FIXED_ANSWERS: [u128; 2] = [0x5c67cb031c184133e8d14c1faa83d38e, 0x5c67cb031c184118e8d14c1faa83d38e];

/// `words` are the driver's version, the runtime's, the process and the thread; `longs` three addresses and the time.
fn digest(words: [u32; 4], longs: [u64; 4], devices: impl Iterator<Item = ([u8; 16], [u32; 3])>) -> [u8; 16] {
    let keyed = |pad: u8| Md2::new().chain_update(KEY.to_be_bytes().map(|byte| byte ^ pad));
    let inner = keyed(0x36).chain_update(words.as_bytes()).chain_update(longs.as_bytes());
    let inner = devices.fold(inner, |hash, (uuid, pci)| hash.chain_update(uuid).chain_update(pci.as_bytes()));
    keyed(0x5c).chain_update(inner.finalize()).finalize().into()
}

pub fn answer(version: u32, time: u64, out: &mut [u8; 16]) -> Outcome {
    *out = match FIXED_ANSWERS.get(version as usize % 10) {
        Some(fixed) => fixed.to_be_bytes(),
        None => {
            let process = process()?;
            let words = [process.driver_version as u32, version, std::process::id(), this_thread() as u32];
            let longs =
                [TABLES[RUNTIME].as_ptr() as u64, TABLES[HANDSHAKE].as_ptr() as u64, TABLES[HANDSHAKE][1], time];
            digest(words, longs, process.devices.iter().map(|device| (device.uuid, device.pci)))
        }
    };
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_digest_matches_one_that_runtimes_accept() {
        let longs = [0x7f0000001000, 0x7f0000002000, 0x7f0000003000, 1700000000];
        let device = (std::array::from_fn(|index| index as u8), [0, 0x3b, 0]);
        let digest = super::digest([13000, 12082, 1234, 0x12345678], longs, [device].into_iter());
        assert_eq!(u128::from_be_bytes(digest), 0x1dac362eb653fe60322ece56203a0bc5);
    }
}
