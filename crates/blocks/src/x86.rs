//! Faster ways for x86-64 processors that have wide vector instructions.

use std::arch::x86_64::*;
use std::sync::atomic::AtomicU64;

use crate::lines::ChangeMask;
use crate::{BLOCK_BYTES, Block};

/// Runs a function, into which the compiler has inlined its loops, with AVX2 if this processor has it.
#[inline(always)]
pub fn with_avx2<T>(function: impl FnOnce() -> T) -> T {
    #[target_feature(enable = "avx2")]
    fn run<T>(function: impl FnOnce() -> T) -> T {
        function()
    }
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the instructions.
        unsafe { run(function) }
    } else {
        function()
    }
}

/// Does the work of [`merge`](crate::merge), if this processor can. Returns whether it could.
///
/// AVX-512 stores any bytes of a cache line at once, and needs no atomic exchange to spare the others.
pub fn merge(memory: &[AtomicU64], shadow: &mut Block, new: &Block, own: &ChangeMask) -> bool {
    let is_possible = is_x86_feature_detected!("avx512bw") && size_of_val(memory) == BLOCK_BYTES;
    if is_possible {
        // SAFETY: the processor has the instructions.
        unsafe { merge_lines(memory, shadow, new, own) };
    }
    is_possible
}

#[target_feature(enable = "avx512bw")]
fn merge_lines(memory: &[AtomicU64], shadow: &mut Block, new: &Block, own: &ChangeMask) {
    let lines = memory.as_chunks::<8>().0.iter().zip(shadow.as_chunks_mut::<64>().0).zip(new.as_chunks::<64>().0);
    for (((line, shadow), new), own) in lines.zip(own.words().as_chunks().0) {
        // SAFETY: each of the three lines has 64 bytes, and that of live memory is made of atomics, which allow stores.
        unsafe {
            let new = _mm512_loadu_si512(new.as_ptr().cast());
            let differing = _mm512_cmpneq_epi8_mask(_mm512_loadu_si512(shadow.as_ptr().cast()), new);
            let changed = differing & !u64::from_le_bytes(*own);
            if changed != 0 {
                _mm512_mask_storeu_epi8(shadow.as_mut_ptr().cast(), changed, new);
                _mm512_mask_storeu_epi8(line.as_ptr().cast_mut().cast(), changed, new);
            }
        }
    }
}
