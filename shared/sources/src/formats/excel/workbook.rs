//! Opens a workbook.

use calamine::{Reader, Sheets, Xlsx, XlsxError};
use paceline_engine::Result;

use crate::content::ContentReader;
use crate::input::Input;

pub const ZIP: &[u8] = b"PK\x03\x04";

pub type Workbook = Sheets<ContentReader>;

pub fn open_workbook(input: &Input) -> Result<Workbook> {
    let bytes = input.content.create_reader(0);
    match Xlsx::new(bytes.clone()) {
        Ok(workbook) if !workbook.sheets_metadata().is_empty() => Ok(Sheets::Xlsx(workbook)),
        Err(XlsxError::Password) => Err(input.create_error("is protected by a password", "save a copy without one")),
        _ => calamine::open_workbook_auto_from_rs(bytes).map_err(|_| {
            input.create_error(
                "is not a workbook, or is a damaged one",
                "save it again or, if it is a zip archive, unpack it",
            )
        }),
    }
}
