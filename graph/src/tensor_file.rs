//! Tensors in safetensors files, keyed by name.

use crate::file::replace;
use crate::graph::Value;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::path::Path;
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::error::{Error, ErrorKind, Result, fail, nearest, quoted};
use superopt_ir::memory::require;

/// The key that the format keeps for itself.
const RESERVED_NAME: &str = "__metadata__";

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
        DType::F8e4m3 => Dtype::F8_E4M3,
        DType::F8e5m2 => Dtype::F8_E5M2,
    }
}

/// The arrays for `wanted`, such as `graph.input_values()`, in that order.
pub fn read<'a>(path: &Path, wanted: impl IntoIterator<Item = &'a Value>) -> Result<Vec<Array>> {
    TensorFile::open(path)?.arrays(wanted)
}

/// A file in memory.
pub struct TensorFile {
    place: String,
    bytes: Vec<u8>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let place = path.display().to_string();
        let unreadable = |cause| Error::new(ErrorKind::Io, format!("cannot read {place}: {cause}"));
        // The file's bytes, and the arrays that are taken from them.
        require(path.metadata().map_err(unreadable)?.len().saturating_mul(2))
            .map_err(|error| error.about("file", &place))?;
        Ok(TensorFile { bytes: std::fs::read(path).map_err(unreadable)?, place })
    }

    fn parsed(&self) -> Result<SafeTensors<'_>> {
        SafeTensors::deserialize(&self.bytes).map_err(|cause| {
            Error::new(ErrorKind::Syntax, format!("{} is not a safetensors file: {cause}", self.place))
        })
    }

    pub fn shapes(&self) -> Result<BTreeMap<String, Vec<u64>>> {
        Ok(self.parsed()?.iter().map(|(name, view)| (name.into(), shape_of(&view))).collect())
    }

    pub fn arrays<'a>(&self, wanted: impl IntoIterator<Item = &'a Value>) -> Result<Vec<Array>> {
        let (file, place) = (self.parsed()?, &self.place);
        let array = |value: &Value| {
            let name = quoted(&value.name);
            let Ok(view) = file.tensor(&value.name) else {
                let mut names = file.names();
                names.sort_unstable();
                fail!(Name, "{place} has no tensor called {name}{}", nearest(&value.name, names));
            };
            let Some(dtype) = DType::ALL.into_iter().find(|&dtype| stored_type(dtype) == view.dtype()) else {
                fail!(Type, "the graph needs {name} as {}, and {place} has it as {}", value.dtype, view.dtype());
            };
            let mut array = Array { shape: shape_of(&view), dtype, bytes: view.data().to_vec() };
            if dtype == DType::Bool {
                array.bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            value.accepts(&array).map(|()| array)
        };
        wanted.into_iter().map(array).collect()
    }
}

fn shape_of(view: &TensorView) -> Vec<u64> {
    view.shape().iter().map(|&extent| extent as u64).collect()
}

/// The bytes of a file. A name that repeats is stored once.
pub fn encode<'a>(
    values: impl IntoIterator<Item = &'a Value>,
    arrays: impl IntoIterator<Item = &'a Array>,
) -> Result<Vec<u8>> {
    let unfit = |cause| Error::new(ErrorKind::Limit, format!("cannot store the tensors as safetensors: {cause}"));
    let mut views = BTreeMap::new();
    for (value, array) in values.into_iter().zip(arrays) {
        if value.name == RESERVED_NAME {
            fail!(Name, "a safetensors file cannot hold a tensor called {RESERVED_NAME:?}; rename it");
        }
        let shape = array.shape.iter().map(|&extent| extent as usize).collect();
        views.insert(&value.name, TensorView::new(stored_type(array.dtype), shape, &array.bytes).map_err(unfit)?);
    }
    require(views.values().map(|view| view.data().len() as u64).sum())
        .map_err(|error| Error { subject: Some("the safetensors file".into()), ..error })?;
    safetensors::serialize(views, None).map_err(unfit)
}

/// Writes the file whole or not at all. A name that repeats is written once.
pub fn write<'a>(
    path: &Path,
    values: impl IntoIterator<Item = &'a Value>,
    arrays: impl IntoIterator<Item = &'a Array>,
) -> Result<()> {
    replace(path, &encode(values, arrays)?)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display())))
}
