//! Reads a request's JSON, with errors that give the path of the field at fault.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

/// A place in a request, which may be empty. `null` counts as empty, as it does in the APIs.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Field { value, path: String::new() }
    }

    pub fn get(&self, key: &str) -> Field<'a> {
        let dot = if self.path.is_empty() { "" } else { "." };
        Field { value: &self.value[key], path: format!("{}{dot}{key}", self.path) }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn exists(&self) -> bool {
        !self.value.is_null()
    }

    /// For options that go by two names.
    pub fn or(self, other: Field<'a>) -> Field<'a> {
        if self.exists() { self } else { other }
    }

    /// The first of these that is there, or else the first.
    pub fn first(&self, keys: &[&str]) -> Field<'a> {
        self.get(keys.iter().find(|&&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn error(&self, problem: impl Display) -> ApiError {
        ApiError::about(&self.path, problem)
    }

    pub fn must_be(&self, wanted: impl Display) -> ApiError {
        let found: String = self.value.to_string().chars().take(60).collect();
        match self.value {
            Value::Null => self.error(format_args!("is missing; it must be {wanted}")),
            _ => self.error(format_args!("must be {wanted}, not {found}")),
        }
    }

    /// Refuses an option that would change the answer and cannot be honoured, unless it is switched off.
    pub fn refuse(&self, remedy: &str) -> Result<()> {
        let is_off = !self.exists() || *self.value == false || *self.value == "";
        if is_off
            || self.value.as_array().is_some_and(Vec::is_empty)
            || self.value.as_object().is_some_and(Map::is_empty)
        {
            return Ok(());
        }
        Err(self.error(format_args!("is not supported; {remedy}")).with_code("unsupported_parameter"))
    }

    fn read<T>(&self, wanted: impl Display, read: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.exists().then(|| read(self.value).ok_or_else(|| self.must_be(wanted))).transpose()
    }

    pub fn boolean(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub fn string(&self) -> Result<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub fn required_string(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.read("an object", Value::as_object)
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        let wanted = format!("a number from {} to {}", range.start(), range.end());
        self.read(wanted, |value| value.as_f64().filter(|number| range.contains(number)).map(|number| number as f32))
    }

    /// Whole numbers past 64 bits are read as the nearest that fits.
    pub fn integer(&self, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let wanted = match (*range.start(), *range.end()) {
            (i64::MIN, i64::MAX) => "a whole number".into(),
            (least, i64::MAX) => format!("a whole number, at least {least}"),
            (least, most) => format!("a whole number from {least} to {most}"),
        };
        let whole = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        self.read(wanted, |value| value.as_i64().or_else(|| whole(value)).filter(|number| range.contains(number)))
    }

    /// None, if the field is empty.
    pub fn items(&self) -> Result<Vec<Field<'a>>> {
        let items = self.read("an array", Value::as_array)?.into_iter().flatten().enumerate();
        Ok(items.map(|(index, value)| Field { value, path: format!("{}[{index}]", self.path) }).collect())
    }

    pub fn some_items(&self) -> Result<Vec<Field<'a>>> {
        Some(self.items()?).filter(|items| !items.is_empty()).ok_or_else(|| self.must_be("an array that is not empty"))
    }
}
