-- The README lies one folder above the notebooks, so its links and images need that folder's name.
local function from_root(address)
  local is_relative = not address:match("^%a+:") and not address:match("^#")
  return (is_relative and quarto.doc.is_format("gfm")) and "nbs/" .. address or address
end

function Link(link)
  link.target = from_root(link.target)
  return link
end

function Image(image)
  image.src = from_root(image.src)
  return image
end
