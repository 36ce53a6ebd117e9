//! The types and contents of a model's tensors, in the file or beside it.

use super::proto;
use crate::infer::check_shape;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::error::{Error, ErrorKind, Result, fail, quoted};
use superopt_ir::memory::{allocate, require};

/// ONNX's types, by number.
const TYPE_NAMES: &str = "undefined float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64 \
    complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1 \
    float8e8m0 uint2 int2 float6e2m3 float6e3m2";

pub(super) fn dtype(number: i64) -> Result<DType> {
    Ok(match TYPE_NAMES.split(' ').nth(number as usize) {
        Some("float") => DType::F32,
        Some("float16") => DType::F16,
        Some("bfloat16") => DType::Bf16,
        Some("float8e4m3fn") => DType::F8e4m3,
        Some("float8e5m2") => DType::F8e5m2,
        Some("int64") => DType::I64,
        Some("int32") => DType::I32,
        Some("int8") => DType::I8,
        Some("uint8") => DType::U8,
        Some("bool") => DType::Bool,
        Some(other) => fail!(Unsupported, "the type {other} is not supported"),
        None => fail!(Unsupported, "the type number {number} is not supported"),
    })
}

pub(super) fn sizes(numbers: &[i64]) -> Result<Vec<u64>> {
    match numbers.iter().find(|&&number| number < 0) {
        Some(negative) => fail!(Shape, "{negative} cannot be a size"),
        None => Ok(numbers.iter().map(|&number| number as u64).collect()),
    }
}

/// Fails at once if the host cannot hold the external weights twice: as read, and on their way to a file or a kernel.
pub(super) fn check_room(tensors: &[proto::Tensor]) -> Result<()> {
    let bytes = |tensor: &proto::Tensor| {
        let (shape, dtype) = (sizes(&tensor.shape).ok()?, dtype(tensor.dtype.into()).ok()?);
        Some(shape.into_iter().fold(dtype.bytes(), u64::saturating_mul))
    };
    let total = tensors.iter().filter(|tensor| tensor.is_external).filter_map(bytes).fold(0, u64::saturating_add);
    let subject = Some(format!("a model with {} MiB of weights", total >> 20));
    require(total.saturating_mul(2)).map_err(|error| Error { subject, ..error })
}

/// The tensor's elements. `model` is the path of the file that holds it.
pub(super) fn array(tensor: &proto::Tensor, model: &Path) -> Result<Array> {
    let (shape, dtype) = (sizes(&tensor.shape)?, dtype(tensor.dtype.into())?);
    check_shape(&shape)?;
    let needed = shape.iter().product::<u64>() * dtype.bytes();
    let mut bytes: Vec<u8> = match dtype {
        _ if tensor.is_external => external(&tensor.external, model, needed)?,
        _ if !tensor.raw.is_empty() => tensor.raw.to_vec(),
        DType::F32 => tensor.floats.iter().flat_map(|value| value.to_le_bytes()).collect(),
        DType::I64 => tensor.longs.iter().flat_map(|value| value.to_le_bytes()).collect(),
        _ => {
            tensor.ints.iter().flat_map(|value| value.to_le_bytes().into_iter().take(dtype.bytes() as usize)).collect()
        }
    };
    if bytes.len() as u64 != needed {
        fail!(Shape, "{dtype}{shape:?} takes {needed} bytes, and the model has {}", bytes.len());
    }
    if dtype == DType::Bool {
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
    Ok(Array { shape, dtype, bytes })
}

fn external(entries: &[proto::Pair], model: &Path, needed: u64) -> Result<Vec<u8>> {
    let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
    let number = |key: &str, default: u64| match entry(key) {
        None => Ok(default),
        Some(text) if let Ok(number) = text.parse() => Ok(number),
        Some(text) => fail!(Syntax, "the {key} of its external data is {}, which is not a count", quoted(text)),
    };
    let (offset, length) = (number("offset", 0)?, number("length", needed)?);
    if length != needed {
        fail!(Shape, "it takes {needed} bytes, and its external data has {length}");
    }
    let location = entry("location").unwrap_or_default();
    let unreadable =
        |cause| Error::new(ErrorKind::Io, format!("cannot read its data from {}: {cause}", quoted(location)));
    let path = beside(model, location).map_err(unreadable)?;
    let Some(path) = path else {
        fail!(Name, "its data must be a file in the model's folder, and is {}", quoted(location))
    };
    let mut file = std::fs::File::open(path).map_err(unreadable)?;
    let (size, end) = (file.metadata().map_err(unreadable)?.len(), offset.saturating_add(length));
    if size < end {
        fail!(Syntax, "its data ends at byte {end} of {}, which has only {size}", quoted(location));
    }
    let mut bytes = allocate(length)?;
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(unreadable)?;
    Ok(bytes)
}

/// The plain file at `location`, unless the path or a link leads out of the model's folder. Where the model is itself
/// a link, as in a download cache, the folder that it leads to counts too.
fn beside(model: &Path, location: &str) -> std::io::Result<Option<PathBuf>> {
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(None);
    }
    let parent = |file: PathBuf| file.parent().unwrap_or(&file).canonicalize();
    let folders = [parent(std::path::absolute(model)?)?, parent(model.canonicalize()?)?];
    let path = folders[0].join(location).canonicalize()?;
    Ok(Some(path).filter(|path| path.is_file() && folders.iter().any(|folder| path.starts_with(folder))))
}
