//! Tensor maps. Callers edit them, so they get the driver's real bytes, remembered by their arguments.

use outboard_protocol::calls::{MAX_RANK, Tensor, TensorForm};

use crate::client::answer_to;
use crate::memo::Effect;
use crate::prelude::*;

/// One value for each of `count` dimensions, and zeros.
fn padded<T: Copy + Default>(items: Items<T>, count: u32) -> Outcome<[T; MAX_RANK]> {
    require(count as usize <= MAX_RANK)?;
    let items = items.read(count as usize)?;
    Ok(std::array::from_fn(|index| items.get(index).copied().unwrap_or_default()))
}

/// The tensor's dimensions, its strides, and the steps between elements.
type Layout = (Items<u64>, Items<u64>, Items<u32>);

fn encode(
    out: &mut CUtensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    layout: Layout,
    modes: [u32; 4],
    form: TensorForm,
) -> Outcome {
    let ([interleave, swizzle, l2_promotion, fill], context) = (modes, current()?);
    let (dimensions, strides, element_strides) =
        (padded(layout.0, rank)?, padded(layout.1, rank.saturating_sub(1))?, padded(layout.2, rank)?);
    let map = Tensor {
        data_type,
        rank,
        address,
        dimensions,
        strides,
        element_strides,
        interleave,
        swizzle,
        l2_promotion,
        fill,
        form,
    };
    let (request, mut client) = (calls::EncodeTensorMap { tensor: Box::new(map.clone()) }, lock()?);
    client.reach_address(context.session, address)?;
    let question = ("tensor map", context.device()?.model, map);
    let answer = client.remember(question, Effect::None, context.target(), &request.into(), &[])?;
    answer_to::<calls::EncodeTensorMap>(&answer).map(|encoded| *out = encoded.map.0)
}

pub fn tiled(
    out: &mut CUtensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    dimensions: Items<u64>,
    strides: Items<u64>,
    tile: Items<u32>,
    steps: Items<u32>,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Outcome {
    let form = TensorForm::Tiled { tile: padded(tile, rank)? };
    encode(out, data_type, rank, address, (dimensions, strides, steps), [interleave, swizzle, l2_promotion, fill], form)
}

pub fn im2col(
    out: &mut CUtensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    dimensions: Items<u64>,
    strides: Items<u64>,
    lower: Items<i32>,
    upper: Items<i32>,
    channels: u32,
    pixels: u32,
    steps: Items<u32>,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Outcome {
    let spatial = rank.saturating_sub(2);
    let form = TensorForm::Im2col { lower: padded(lower, spatial)?, upper: padded(upper, spatial)?, channels, pixels };
    encode(out, data_type, rank, address, (dimensions, strides, steps), [interleave, swizzle, l2_promotion, fill], form)
}

pub fn im2col_wide(
    out: &mut CUtensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    dimensions: Items<u64>,
    strides: Items<u64>,
    lower: i32,
    upper: i32,
    channels: u32,
    pixels: u32,
    steps: Items<u32>,
    interleave: u32,
    mode: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Outcome {
    let form = TensorForm::Im2colWide { lower, upper, channels, pixels, mode };
    encode(out, data_type, rank, address, (dimensions, strides, steps), [interleave, swizzle, l2_promotion, fill], form)
}

pub fn replace_address(map: &mut CUtensorMap, address: u64) -> Outcome {
    let (context, mut client) = (current()?, lock()?);
    client.reach_address(context.session, address)?;
    remote::cuTensorMapReplaceAddress(map, address).remember(&mut client, context.target(), &context.device()?.model)
}

pub fn set_class(map: &mut CUtensorMap, wanted: u32, granted: Option<&mut u32>) -> Outcome {
    let (context, mut ignored) = (current()?, 0);
    let granted = granted.unwrap_or(&mut ignored);
    *granted = CU_TENSOR_MAP_ALLOC_CLASS_SMALL;
    remote::cuTensorMapSetAllocationClass(map, wanted, granted).remember(
        &mut lock()?,
        context.target(),
        &context.device()?.model,
    )
}
