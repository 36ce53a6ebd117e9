//! Values stored for this very build to read back: a line naming the build, a checksum, and the value.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// How the header of every build starts.
const MARK: &[u8; 16] = b"superopt sealed ";
/// The first number is the version of this layout.
const HEADER: &str = concat!("superopt sealed 1 ", env!("CARGO_PKG_VERSION"), " ", env!("SUPEROPT_FINGERPRINT"), "\n");

pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

pub(crate) fn digest_file(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut File::open(path)?, &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}

/// Whether any build of superopt sealed the file.
pub(crate) fn is_sealed(path: &Path) -> bool {
    let mut start = [0; MARK.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *MARK
}

pub(crate) fn seal(value: &impl Serialize) -> Option<Vec<u8>> {
    let body = postcard::to_stdvec(value).ok()?;
    Some([HEADER.as_bytes(), &Sha256::digest(&body), &body].concat())
}

/// Nothing if the bytes are damaged, or were sealed by another build.
pub(crate) fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (checksum, body) = bytes.strip_prefix(HEADER.as_bytes())?.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(body)[..] == *checksum).then(|| postcard::from_bytes(body).ok())?
}
