//! The file that tells a folder of Outboard's libraries from one of NVIDIA's.

use std::io;
use std::path::Path;

const MARKER: &str = ".outboard-libraries";

/// Returns whether the libraries in `folder` are Outboard's.
pub fn is_ours(folder: &Path) -> bool {
    folder.join(MARKER).exists()
}

/// Marks `folder` as one whose libraries are Outboard's.
pub fn mark(folder: &Path) -> io::Result<()> {
    if is_ours(folder) { Ok(()) } else { std::fs::write(folder.join(MARKER), "") }
}
