//! Lets a C structure be a field of a message.

use std::fmt;

use outboard_abi::flat::Flat;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A structure of `cuda.h` that travels as its bytes.
#[derive(Clone, Copy)]
pub struct Raw<T>(pub T);

impl<T: Flat> fmt::Debug for Raw<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "<{} bytes>", size_of::<T>())
    }
}

impl<T: Flat> Serialize for Raw<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_bytes())
    }
}

impl<'de, T: Flat> Deserialize<'de> for Raw<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        T::read_from_bytes(bytes).map(Raw).map_err(|_| D::Error::custom("a structure of the wrong size"))
    }
}
