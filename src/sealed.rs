//! Values stored for this very build to read back: a line naming the build, a checksum, and the value.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// The first number is the version of this layout.
const HEADER: &str = concat!("superopt sealed 1 ", env!("CARGO_PKG_VERSION"), " ", env!("SUPEROPT_FINGERPRINT"), "\n");

pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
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
