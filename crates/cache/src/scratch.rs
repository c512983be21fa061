//! A file for one process's own data, such as swapped-out GPU memory, that nobody can read once the process has ended.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use crate::cipher::apply_keystream;

/// What the file begins with. It tells whoever finds one in `/proc` what it is, and gives the number of its format.
const HEADER: &[u8] = b"outboard scratch file, format 1\n";
/// Where the block at offset 0 lies in the file.
const BLOCKS_START: u64 = 4096;

/// A file of blocks, encrypted under a random key that exists only in memory. Deleting a file would not be enough, as
/// its blocks stay on the disk.
pub struct ScratchFile {
    file: File,
    key: [u8; 32],
    /// The nonce of the block at each offset. Every write takes a new one.
    nonces: HashMap<u64, u64>,
    /// How many blocks have been written, which is also the last nonce.
    writes: u64,
    /// Kept so that a write allocates nothing.
    ciphertext: Vec<u8>,
}

impl ScratchFile {
    /// Takes over `file`, whose contents no longer count.
    pub fn new(file: File) -> io::Result<ScratchFile> {
        let mut key = [0; 32];
        aws_lc_rs::rand::fill(&mut key).map_err(|_| io::Error::other("there are no random numbers for a key"))?;
        file.write_all_at(HEADER, 0)?;
        Ok(ScratchFile { file, key, nonces: HashMap::new(), writes: 0, ciphertext: Vec::new() })
    }

    /// Writes a block at `offset`. Blocks at different offsets must not overlap.
    pub fn write_block(&mut self, block: &[u8], offset: u64) -> io::Result<()> {
        self.writes += 1;
        self.nonces.remove(&offset);
        block.clone_into(&mut self.ciphertext);
        apply_keystream(&self.key, self.writes, &mut self.ciphertext)?;
        self.file.write_all_at(&self.ciphertext, BLOCKS_START + offset)?;
        self.nonces.insert(offset, self.writes);
        Ok(())
    }

    /// Fills `out` from the block that was last written at `offset`.
    pub fn read_block(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let nonce = self.nonces.get(&offset).ok_or(ErrorKind::NotFound)?;
        self.file.read_exact_at(out, BLOCKS_START + offset)?;
        apply_keystream(&self.key, *nonce, out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_read_back_and_equal_ones_differ_on_disk() {
        let file = tempfile::tempfile().unwrap();
        let mut scratch = ScratchFile::new(file.try_clone().unwrap()).unwrap();
        let mut seen = vec![[7; 64]];
        for offset in [0, 64, 0] {
            let mut block = [0; 64];
            scratch.write_block(&[7; 64], offset).unwrap();
            file.read_exact_at(&mut block, BLOCKS_START + offset).unwrap();
            assert!(!seen.contains(&block));
            seen.push(block);
            scratch.read_block(&mut block, offset).unwrap();
            assert_eq!(block, [7; 64]);
        }
        assert_eq!(scratch.read_block(&mut [0; 64], 128).unwrap_err().kind(), ErrorKind::NotFound);
        let mut header = [0; HEADER.len()];
        file.read_exact_at(&mut header, 0).unwrap();
        assert_eq!(&header, b"outboard scratch file, format 1\n");
    }
}
