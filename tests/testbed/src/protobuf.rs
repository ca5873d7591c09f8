//! Just enough protobuf to speak to Mesos by field number. It shares no code with the product.

fn varint(value: u64) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

pub fn number(field: u64, value: u64) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

pub fn double(field: u64, value: f64) -> Vec<u8> {
    [varint(field << 3 | 1), value.to_le_bytes().into()].concat()
}

pub fn bytes(field: u64, value: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(field << 3 | 2), &varint(value.as_ref().len() as u64), value.as_ref()].concat()
}

/// A Mesos resource.
pub fn scalar(name: &str, amount: f64) -> Vec<u8> {
    [bytes(1, name), number(2, 0), bytes(3, double(1, amount))].concat()
}

/// The sum of the scalar resources of this name in a repeated field.
pub fn amount(message: &[u8], field: u64, name: &str) -> f64 {
    let named =
        bytes_field(message, field).into_iter().filter(|resource| bytes_field(resource, 1)[0] == name.as_bytes());
    named.map(|resource| f64::from_le_bytes(bytes_field(resource, 3)[0][1..].try_into().unwrap())).sum()
}

/// Each field's number, with its value as a varint or as bytes.
fn fields(mut message: &[u8]) -> impl Iterator<Item = (u64, u64, &[u8])> {
    fn take_varint(message: &mut &[u8]) -> Option<u64> {
        let length = message.iter().position(|byte| *byte < 128)? + 1;
        Some(message.split_off(..length)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 127)))
    }
    std::iter::from_fn(move || {
        let key = take_varint(&mut message)?;
        let length = match key & 7 {
            0 => return Some((key >> 3, take_varint(&mut message)?, &[][..])),
            1 => 8,
            2 => take_varint(&mut message)? as usize,
            _ => 4,
        };
        Some((key >> 3, 0, message.split_off(..length)?))
    })
}

pub fn bytes_field(message: &[u8], field: u64) -> Vec<&[u8]> {
    fields(message).filter(|found| found.0 == field).map(|found| found.2).collect()
}

pub fn number_field(message: &[u8], field: u64) -> Option<u64> {
    fields(message).find(|found| found.0 == field).map(|found| found.1)
}
