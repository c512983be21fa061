//! Works out how C lays out the generated types on a 64-bit machine. The compiler checks every result again, in the
//! assertions that come with each flat type.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use quote::ToTokens;
use syn::{Attribute, Expr, Field, Ident, Item, Lit, Type, UseTree};

/// A type's size and alignment.
#[derive(Clone, Copy)]
pub struct Layout {
    pub size_bytes: usize,
    pub align_bytes: usize,
}

/// A type with its aliases resolved.
pub enum Shape {
    /// An integer or a floating-point number of this size.
    Number(usize),
    Pointer,
    Array {
        item: Box<Type>,
        len: usize,
    },
    /// A struct or a union.
    Record(Ident),
}

/// A struct or a union, with the place of each field.
pub struct Record {
    pub is_union: bool,
    pub fields: Vec<PlacedField>,
    pub layout: Layout,
}

/// A field of a struct, or a member of a union.
pub struct PlacedField {
    pub name: Ident,
    pub ty: Type,
    pub offset_bytes: usize,
    pub size_bytes: usize,
}

/// A header's aliases, structs and unions, by name.
pub struct Types(BTreeMap<Ident, Item>);

impl Types {
    pub fn new(file: &syn::File) -> Types {
        let mut types = BTreeMap::new();
        for item in &file.items {
            let item = alias_in_use(item).unwrap_or_else(|| item.clone());
            let name = match &item {
                Item::Type(alias) => &alias.ident,
                Item::Struct(record) => &record.ident,
                Item::Union(record) => &record.ident,
                _ => continue,
            };
            types.insert(name.clone(), item);
        }
        Types(types)
    }

    pub fn shape(&self, ty: &Type) -> Result<Shape> {
        let unknown = || format!("the layout of {} is not known", ty.to_token_stream());
        let name = match ty {
            Type::Ptr(_) => return Ok(Shape::Pointer),
            Type::Array(array) => return Ok(Shape::Array { item: array.elem.clone(), len: number_in(&array.len)? }),
            Type::Path(path) => &path.path.segments.last().with_context(unknown)?.ident,
            _ => bail!(unknown()),
        };
        match self.0.get(name) {
            Some(Item::Type(alias)) => self.shape(&alias.ty),
            Some(_) => Ok(Shape::Record(name.clone())),
            None => size_of_number(name).map(Shape::Number).with_context(unknown),
        }
    }

    fn layout(&self, ty: &Type) -> Result<Layout> {
        Ok(match self.shape(ty)? {
            Shape::Number(size_bytes) => Layout { size_bytes, align_bytes: size_bytes },
            Shape::Pointer => Layout { size_bytes: 8, align_bytes: 8 },
            Shape::Array { item, len } => {
                let item = self.layout(&item)?;
                Layout { size_bytes: item.size_bytes * len, align_bytes: item.align_bytes }
            }
            Shape::Record(name) => self.record(&name)?.layout,
        })
    }

    pub fn record(&self, name: &Ident) -> Result<Record> {
        let (attributes, declared, is_union): (_, Vec<&Field>, _) = match self.0.get(name) {
            Some(Item::Struct(record)) => (&record.attrs, record.fields.iter().collect(), false),
            Some(Item::Union(record)) => (&record.attrs, record.fields.named.iter().collect(), true),
            _ => bail!("{name} is neither a struct nor a union"),
        };
        let mut fields = Vec::new();
        let mut end_bytes = 0usize;
        let mut align_bytes = declared_alignment(attributes)?;
        for field in declared {
            let layout = self.layout(&field.ty)?;
            let offset_bytes = if is_union { 0 } else { end_bytes.next_multiple_of(layout.align_bytes) };
            end_bytes = end_bytes.max(offset_bytes + layout.size_bytes);
            align_bytes = align_bytes.max(layout.align_bytes);
            let name = field.ident.clone().context("a field has no name")?;
            fields.push(PlacedField { name, ty: field.ty.clone(), offset_bytes, size_bytes: layout.size_bytes });
        }
        let layout = Layout { size_bytes: end_bytes.next_multiple_of(align_bytes), align_bytes };
        Ok(Record { is_union, fields, layout })
    }
}

/// Returns `pub use self::A as B` as the alias `type B = A`. Bindgen writes the typedef of an enum in the first way.
fn alias_in_use(item: &Item) -> Option<Item> {
    let Item::Use(syn::ItemUse { tree: UseTree::Path(path), .. }) = item else { return None };
    let UseTree::Rename(syn::UseRename { ident, rename, .. }) = &*path.tree else { return None };
    Some(syn::parse_quote!(type #rename = #ident;))
}

fn size_of_number(name: &Ident) -> Option<usize> {
    match name.to_string().as_str() {
        "c_char" | "c_schar" | "c_uchar" | "u8" => Some(1),
        "c_short" | "c_ushort" | "u16" => Some(2),
        "c_int" | "c_uint" | "u32" | "f32" => Some(4),
        "c_long" | "c_ulong" | "c_longlong" | "c_ulonglong" | "u64" | "usize" | "f64" => Some(8),
        _ => None,
    }
}

fn number_in(expression: &Expr) -> Result<usize> {
    let Expr::Lit(syn::ExprLit { lit: Lit::Int(number), .. }) = expression else {
        bail!("{} is not a number", expression.to_token_stream())
    };
    Ok(number.base10_parse()?)
}

/// Returns the `N` of `#[repr(align(N))]`, or 1 if there is no such attribute.
fn declared_alignment(attributes: &[Attribute]) -> Result<usize> {
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("repr")) {
        if let Expr::Call(align) = attribute.parse_args()? {
            return number_in(align.args.first().context("an alignment has no number")?);
        }
    }
    Ok(1)
}
