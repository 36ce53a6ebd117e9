//! Typed access to JSON values, with errors that say what was expected where.

use super::json::{Data, Json, number};
use superopt_ir::dtype::DType;
use superopt_ir::error::{Error, ErrorKind, Result, fail, nearest, quoted};
use superopt_ir::scalar::Scalar;

/// A value, with the key under which it (or the list that holds it) was found.
#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    pub key: &'a str,
    pub json: &'a Json,
}

/// The members of an object. One that is `null` counts as absent.
pub(crate) struct Object<'a> {
    pub line: u32,
    pub members: &'a [(String, Json)],
}

impl<'a> Field<'a> {
    pub fn error(self, kind: ErrorKind, cause: String) -> Error {
        Error::new(kind, cause).at(self.json.line)
    }

    pub fn expected<T>(self, wanted: &str) -> Result<T> {
        let found = match &self.json.data {
            Data::Null => "null".into(),
            Data::Scalar(value) => value.to_string(),
            Data::Text(text) => quoted(text),
            Data::List(items) => format!("a list of {}", items.len()),
            Data::Object(_) => "an object".into(),
        };
        let place = if self.key.is_empty() { String::new() } else { format!(" in {}", quoted(self.key)) };
        Err(self.error(ErrorKind::Syntax, format!("expected {wanted}{place}, found {found}")))
    }

    pub fn is_null(self) -> bool {
        matches!(self.json.data, Data::Null)
    }

    pub fn is_list(self) -> bool {
        matches!(self.json.data, Data::List(_))
    }

    pub fn object(self) -> Result<Object<'a>> {
        match &self.json.data {
            Data::Object(members) => Ok(Object { line: self.json.line, members }),
            _ => self.expected("an object"),
        }
    }

    /// The items of a list. Any other value stands for a list of one.
    pub fn items(self) -> impl ExactSizeIterator<Item = Field<'a>> + DoubleEndedIterator {
        let items = if let Data::List(items) = &self.json.data { items } else { std::slice::from_ref(self.json) };
        items.iter().map(move |json| Field { key: self.key, json })
    }

    pub fn each<T>(self, read: impl FnMut(Field<'a>) -> Result<T>) -> Result<Vec<T>> {
        self.items().map(read).collect()
    }

    pub fn text(self) -> Result<&'a str> {
        if let Data::Text(text) = &self.json.data { Ok(text) } else { self.expected("text in quotes") }
    }

    /// Text from a fixed vocabulary, in which letter case and surrounding space mean nothing.
    pub fn keyword(self) -> Result<String> {
        Ok(self.text()?.trim().to_lowercase())
    }

    /// A truth value or number, in quotes or not.
    pub fn scalar(self) -> Result<Scalar> {
        match &self.json.data {
            Data::Scalar(value) => Ok(*value),
            Data::Text(text) if let Some(value) = number(text.trim()) => Ok(value),
            Data::Text(text) if let Ok(holds) = text.trim().to_lowercase().parse() => Ok(Scalar::Bool(holds)),
            _ => self.expected("a number"),
        }
    }

    pub fn real(self) -> Result<f64> {
        match self.scalar()? {
            Scalar::Bool(_) => self.expected("a number"),
            value => Ok(value.to_f64()),
        }
    }

    /// A whole number. One beyond 64 bits becomes the nearest that is not, which any limit then refuses.
    pub fn integer(self) -> Result<i64> {
        match self.scalar() {
            Ok(Scalar::Int(value)) => Ok(value),
            Ok(value @ Scalar::Real(_)) if value.to_f64().fract() == 0.0 => Ok(value.to_i64()),
            _ => self.expected("a whole number"),
        }
    }

    pub fn size(self) -> Result<u64> {
        u64::try_from(self.integer()?).or_else(|_| self.expected("a size of 0 or more"))
    }

    pub fn flag(self) -> Result<bool> {
        match self.scalar().map(Scalar::to_f64) {
            Ok(value @ (0.0 | 1.0)) => Ok(value == 1.0),
            _ => self.expected("true or false"),
        }
    }

    pub fn dtype(self) -> Result<DType> {
        let word = self.keyword()?;
        let bare = ["torch.", "numpy.", "np.", "jnp."].iter().find_map(|prefix| word.strip_prefix(prefix));
        let names = DType::ALL.map(DType::name);
        Ok(match bare.unwrap_or(&word) {
            "f32" | "fp32" | "float32" | "float" | "single" => DType::F32,
            "f16" | "fp16" | "float16" | "half" => DType::F16,
            "bf16" | "bfloat16" => DType::Bf16,
            "i64" | "int64" | "long" => DType::I64,
            "i32" | "int32" | "int" => DType::I32,
            "i8" | "int8" => DType::I8,
            "u8" | "uint8" | "byte" => DType::U8,
            "bool" | "boolean" => DType::Bool,
            "f8e4m3" | "float8_e4m3fn" => DType::F8e4m3,
            "f8e5m2" | "float8_e5m2" => DType::F8e5m2,
            "f64" | "fp64" | "float64" | "double" => {
                let cause = format!("the type {word} is not supported yet; the types are {}", names.join(", "));
                return Err(self.error(ErrorKind::Unsupported, cause));
            }
            other => {
                let spelled = ["float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8"];
                let hint = nearest(other, names.into_iter().chain(spelled));
                return Err(self.error(ErrorKind::Name, format!("unknown type {}{hint}", quoted(self.text()?))));
            }
        })
    }
}

impl<'a> Object<'a> {
    /// Refuses a key that is not among `keys`, or appears twice.
    pub fn allow(&self, keys: &[&str]) -> Result<()> {
        for (position, (key, json)) in self.members.iter().enumerate() {
            let cause = if !keys.contains(&key.as_str()) {
                let (hint, all) = (nearest(key, keys.iter().copied()), keys.join(", "));
                format!("unknown attribute {}{hint} (allowed here: {all})", quoted(key))
            } else if self.members[..position].iter().any(|(earlier, _)| earlier == key) {
                format!("{} is given twice", quoted(key))
            } else {
                continue;
            };
            return Err(Error::new(ErrorKind::Name, cause).at(json.line));
        }
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        let (key, json) = self.members.iter().find(|(known, _)| known == key)?;
        Some(Field { key, json }).filter(|field| !field.is_null())
    }

    pub fn require(&self, key: &str) -> Result<Field<'a>> {
        let missing = || {
            let mut present = self.members.iter().map(|(present, _)| present);
            match present.find(|&present| present != key && strsim::osa_distance(&present.to_lowercase(), key) <= 1) {
                Some(typo) => fail!(Name, "{key:?} is missing; is {} meant to be it?", quoted(typo)),
                None => fail!(Name, "{key:?} is missing"),
            }
        };
        self.get(key).map_or_else(missing, Ok).map_err(|error| error.at(self.line))
    }

    pub fn or<T>(&self, key: &str, default: T, read: impl FnOnce(Field<'a>) -> Result<T>) -> Result<T> {
        self.get(key).map_or(Ok(default), read)
    }

    /// The items of a list that may be absent.
    pub fn items(&self, key: &str) -> Vec<Field<'a>> {
        self.get(key).into_iter().flat_map(Field::items).collect()
    }
}
