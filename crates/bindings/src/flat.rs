//! Generates the flat forms of the structures that travel as bytes. `outboard_abi::flat` says what a flat form is.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use proc_macro2::{Literal, TokenStream};
use quote::{format_ident, quote};
use syn::{Ident, Item, Type, parse_quote};

use crate::layout::{Record, Shape, Types};

/// The structures that the protocol or the table of calls sends as bytes.
const TRAVELLING: &[&str] = &[
    "CUDA_ARRAY3D_DESCRIPTOR",
    "CUDA_ARRAY_DESCRIPTOR",
    "CUDA_ARRAY_MEMORY_REQUIREMENTS",
    "CUDA_ARRAY_SPARSE_PROPERTIES",
    "CUDA_MEMSET_NODE_PARAMS",
    "CUDA_RESOURCE_DESC",
    "CUDA_RESOURCE_VIEW_DESC",
    "CUDA_TEXTURE_DESC",
    "CU_DEV_SM_RESOURCE_GROUP_PARAMS",
    "CUarrayMapInfo",
    "CUdevResource",
    "CUexecAffinityParam",
    "CUgraphEdgeData",
    "CUlaunchAttributeValue",
    "CUmemAccessDesc",
    "CUmemLocation",
    "CUstreamBatchMemOpParams",
    "CUtensorMap",
];

/// What a type needs to become flat.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Flatness {
    /// Nothing: the type is made of numbers, with no gaps.
    AlreadyFlat,
    /// A form of its own, into which the type can be copied field by field. The type holds padding or pointers.
    Convertible,
    /// A form of its own, and a reader that knows which member is in use. The type holds a union.
    HoldsUnion,
}

/// Returns the module `flat`. Those structs in `cuda` that are flat already get zerocopy's traits themselves.
pub fn generate(cuda: &mut syn::File) -> Result<syn::File> {
    let mut generator = Generator { types: Types::new(cuda), records: BTreeMap::new(), code: TokenStream::new() };
    for name in TRAVELLING {
        let alias = format_ident!("{name}");
        let FlatType { ty, flatness } = generator.flatten(&parse_quote!(#alias))?;
        if flatness != Flatness::AlreadyFlat {
            generator.code.extend(quote!(pub type #alias = #ty;));
        }
    }
    for item in &mut cuda.items {
        if let Item::Struct(record) = item
            && generator.records.get(&record.ident) == Some(&Flatness::AlreadyFlat)
        {
            record.attrs.push(parse_quote! {
                #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
            });
        }
    }
    Ok(syn::parse2(generator.code)?)
}

/// The type that stands for a C type in a flat form.
struct FlatType {
    ty: Type,
    flatness: Flatness,
}

struct Generator {
    types: Types,
    /// The structs and unions that have been generated.
    records: BTreeMap<Ident, Flatness>,
    code: TokenStream,
}

impl Generator {
    /// Returns the flat type for `ty`, and generates the flat forms of all structs and unions in it.
    fn flatten(&mut self, ty: &Type) -> Result<FlatType> {
        let unchanged = FlatType { ty: ty.clone(), flatness: Flatness::AlreadyFlat };
        match self.types.shape(ty)? {
            Shape::Number(_) => Ok(unchanged),
            Shape::Pointer => Ok(FlatType { ty: parse_quote!(u64), flatness: Flatness::Convertible }),
            Shape::Array { item, .. } if self.flatten(&item)?.flatness == Flatness::AlreadyFlat => Ok(unchanged),
            Shape::Array { .. } => bail!("an array of items that are not flat has no flat form yet"),
            // A flat form has the name of its C type, and hides that type in the module `flat`.
            Shape::Record(name) => Ok(FlatType { flatness: self.flatten_record(&name)?, ty: parse_quote!(#name) }),
        }
    }

    fn flatten_record(&mut self, name: &Ident) -> Result<Flatness> {
        if let Some(&flatness) = self.records.get(name) {
            return Ok(flatness);
        }
        let record = self.types.record(name)?;
        let mut fields = Vec::new();
        for field in &record.fields {
            fields.push(self.flatten(&field.ty)?);
        }
        let flatness = flatness_of(&record, &fields);
        if flatness != Flatness::AlreadyFlat {
            let definition =
                if record.is_union { flat_union(name, &record, &fields) } else { flat_struct(name, &record, &fields) };
            self.code.extend(quote! {
                #[repr(C)]
                #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
                #definition
                impl Default for #name {
                    fn default() -> Self {
                        Self::new_zeroed()
                    }
                }
            });
            self.code.extend(layout_checks(name, &record));
        }
        if flatness == Flatness::Convertible {
            self.code.extend(self.conversion(name, &record)?);
        }
        self.code.extend(quote!(impl Flat for #name { type C = cuda::#name; }));
        self.records.insert(name.clone(), flatness);
        Ok(flatness)
    }

    /// Returns the conversion from a C struct that holds no union. It reads the fields, and never the padding.
    fn conversion(&self, name: &Ident, record: &Record) -> Result<TokenStream> {
        let mut assignments = Vec::new();
        for field in &record.fields {
            let field_name = &field.name;
            let value = match self.types.shape(&field.ty)? {
                Shape::Pointer => quote!(value.#field_name as u64),
                Shape::Record(inner) if self.records[&inner] == Flatness::Convertible => {
                    quote!((&value.#field_name).into())
                }
                _ => quote!(value.#field_name),
            };
            assignments.push(quote!(flat.#field_name = #value;));
        }
        Ok(quote! {
            impl From<&cuda::#name> for #name {
                fn from(value: &cuda::#name) -> Self {
                    let mut flat = Self::new_zeroed();
                    #(#assignments)*
                    flat
                }
            }
        })
    }
}

fn flatness_of(record: &Record, fields: &[FlatType]) -> Flatness {
    let field_bytes: usize = record.fields.iter().map(|field| field.size_bytes).sum();
    let own = if record.is_union {
        Flatness::HoldsUnion
    } else if field_bytes < record.layout.size_bytes {
        Flatness::Convertible
    } else {
        Flatness::AlreadyFlat
    };
    fields.iter().map(|field| field.flatness).fold(own, Flatness::max)
}

/// Returns a struct in which a private array of bytes fills each gap.
fn flat_struct(name: &Ident, record: &Record, fields: &[FlatType]) -> TokenStream {
    let mut lines = Vec::new();
    let mut end_bytes = 0;
    for (field, FlatType { ty, .. }) in record.fields.iter().zip(fields) {
        let field_name = &field.name;
        lines.extend(padding(end_bytes, field.offset_bytes));
        lines.push(quote!(pub #field_name: #ty));
        end_bytes = field.offset_bytes + field.size_bytes;
    }
    lines.extend(padding(end_bytes, record.layout.size_bytes));
    quote!(pub struct #name { #(#lines,)* })
}

/// Returns the field that fills the gap between two offsets, if there is a gap.
fn padding(start_bytes: usize, end_bytes: usize) -> Option<TokenStream> {
    let name = format_ident!("_padding_at_{start_bytes}");
    let len = Literal::usize_unsuffixed(end_bytes - start_bytes);
    (start_bytes < end_bytes).then(|| quote!(#name: [u8; #len]))
}

/// Returns a struct of words as large and as aligned as a union, with two methods that view it as each member.
fn flat_union(name: &Ident, record: &Record, members: &[FlatType]) -> TokenStream {
    let word = format_ident!("u{}", record.layout.align_bytes * 8);
    let words = Literal::usize_unsuffixed(record.layout.size_bytes / record.layout.align_bytes);
    let mut methods = Vec::new();
    for (member, FlatType { ty, .. }) in record.fields.iter().zip(members) {
        let getter = &member.name;
        let mutable_getter = format_ident!("{getter}_mut");
        methods.push(quote! {
            pub fn #getter(&self) -> &#ty {
                member(self)
            }
            pub fn #mutable_getter(&mut self) -> &mut #ty {
                member_mut(self)
            }
        });
    }
    quote! {
        pub struct #name([#word; #words]);
        impl #name { #(#methods)* }
    }
}

/// Returns assertions, made at compile time, that a flat form is laid out as its C type is.
fn layout_checks(name: &Ident, record: &Record) -> TokenStream {
    let fields = record.fields.iter().filter(|_| !record.is_union).map(|field| &field.name);
    quote! {
        const _: () = {
            type C = cuda::#name;
            type F = #name;
            assert!(size_of::<F>() == size_of::<C>() && align_of::<F>() == align_of::<C>());
            #(assert!(offset_of!(F, #fields) == offset_of!(C, #fields));)*
        };
    }
}
