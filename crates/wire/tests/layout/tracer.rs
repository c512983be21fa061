//! Learns the layout of a type by making up values for it to deserialise, and noting what it asks for.

use std::collections::{BTreeSet, HashMap};

use serde::de::value::Error;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer, SeqAccess,
    VariantAccess, Visitor,
};

/// Each value takes an enum's next variant. These are enough for every variant of the innermost.
const VALUES: usize = 10_000;
static ZEROS: [u8; 1024] = [0; 1024];

#[derive(Default)]
pub struct Tracer {
    /// One for each structure and variant.
    pub lines: BTreeSet<String>,
    /// The layouts of the values read so far, of what is being read.
    parts: Vec<String>,
    /// The structure or variant that is being read, and how many C structures it has had so far.
    within: (String, usize),
    /// How many values of each enum have been made.
    made: HashMap<&'static str, usize>,
    /// A C structure takes only its own size, so that is found by trying. By place, and the place that was tried last.
    sizes: HashMap<(String, usize), usize>,
    tried: (String, usize),
}

impl Tracer {
    pub fn trace<T: DeserializeOwned>(&mut self) {
        for _ in 0..VALUES {
            while let Err(error) = T::deserialize(&mut *self) {
                let size = self.sizes.entry(self.tried.clone()).or_default();
                *size += 1;
                assert!(*size <= ZEROS.len(), "{error}");
            }
            self.parts.clear();
        }
    }

    /// Reads something that consists of other values, and gives their layouts too.
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<(T, Vec<String>), Error> {
        let outer = std::mem::take(&mut self.parts);
        let value = read(self);
        let inner = std::mem::replace(&mut self.parts, outer);
        Ok((value?, inner))
    }

    fn unnamed<T>(&mut self, kind: &str, read: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        let (value, parts) = self.nested(read)?;
        let all_alike = parts.len() > 2 && parts.iter().all(|part| *part == parts[0]);
        let inner = if all_alike { format!("{} times {}", parts.len(), parts[0]) } else { parts.join(", ") };
        self.parts.push(format!("{kind}({inner})"));
        Ok(value)
    }

    /// Reads what gets a line of its own.
    fn named<T>(
        &mut self,
        name: &str,
        fields: &[&str],
        read: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let outer = std::mem::replace(&mut self.within, (name.into(), 0));
        let read = self.nested(read);
        self.within = outer;
        let (value, mut parts) = read?;
        parts.iter_mut().zip(fields).for_each(|(part, field)| *part = format!("{field} {part}"));
        self.lines.insert(format!("{name}: {}", parts.join(", ")));
        Ok(value)
    }
}

macro_rules! simple {
    ($($method:ident $visit:ident $name:literal;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.parts.push($name.into());
            visitor.$visit(Default::default())
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Tracer {
    type Error = Error;

    simple! {
        deserialize_bool visit_bool "bool";
        deserialize_u8 visit_u8 "u8";
        deserialize_u16 visit_u16 "u16";
        deserialize_u32 visit_u32 "u32";
        deserialize_u64 visit_u64 "u64";
        deserialize_i32 visit_i32 "i32";
        deserialize_i64 visit_i64 "i64";
        deserialize_f32 visit_f32 "f32";
        deserialize_string visit_string "text";
        deserialize_byte_buf visit_byte_buf "bytes";
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.within.1 += 1;
        self.tried = self.within.clone();
        let size = self.sizes.get(&self.tried).copied().unwrap_or(0);
        self.parts.push(format!("bytes({size})"));
        visitor.visit_borrowed_bytes(&ZEROS[..size])
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.unnamed("option", |tracer| visitor.visit_some(tracer))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.unnamed("list", |tracer| visitor.visit_seq(Items(tracer, 1)))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.unnamed("", |tracer| visitor.visit_seq(Items(tracer, len)))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value, Error> {
        self.parts.push(name.into());
        self.named(name, &[], |tracer| visitor.visit_newtype_struct(tracer))
    }

    fn deserialize_struct<V: Visitor<'de>>(self, name: &str, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.parts.push(name.into());
        self.named(name, fields, |tracer| visitor.visit_seq(Items(tracer, fields.len())))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.parts.push(name.into());
        let index = self.made.get(name).unwrap_or(&0) % variants.len();
        let line = format!("{name} {index:02} {}", variants[index]);
        visitor.visit_enum(Variant { tracer: self, index, line }).inspect(|_| *self.made.entry(name).or_default() += 1)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom(format!("{} holds a type that the tracer has yet to learn", self.within.0)))
    }

    serde::forward_to_deserialize_any! {
        i8 i16 f64 char str unit unit_struct tuple_struct map identifier ignored_any
    }
}

/// So many values in a row.
struct Items<'a>(&'a mut Tracer, usize);

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }
}

struct Variant<'a> {
    tracer: &'a mut Tracer,
    index: usize,
    line: String,
}

impl<'de> EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((seed.deserialize(self.index.into_deserializer())?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.tracer.named(&self.line, &[], |_| Ok(()))
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        self.tracer.named(&self.line, &[], |tracer| seed.deserialize(tracer))
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.tracer.named(&self.line, &[], |tracer| visitor.visit_seq(Items(tracer, len)))
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.tracer.named(&self.line, fields, |tracer| visitor.visit_seq(Items(tracer, fields.len())))
    }
}
